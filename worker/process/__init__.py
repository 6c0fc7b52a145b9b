"""Starts the child processes that run stages, watches them, and ends them."""
