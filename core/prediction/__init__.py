"""Runs a `predict` job: answers every row, and writes the `predictions` artifact."""
