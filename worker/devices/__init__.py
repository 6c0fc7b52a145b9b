"""Finds this box's devices and their free memory, without importing torch."""
