"""Writes a whole model in the form in which its base was published."""
