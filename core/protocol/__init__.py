"""The messages between Tunery's own processes. None of them is public."""
