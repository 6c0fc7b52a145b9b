"""Plans a `predict` job, which answers every row of its data."""
