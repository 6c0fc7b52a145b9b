"""The entry points that a worker runs, each in a process of its own."""
