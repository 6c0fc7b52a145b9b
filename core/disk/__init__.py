"""Measuring what uses the disk, and freeing it."""
