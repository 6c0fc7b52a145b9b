"""Grading by a language model: what it is asked, how its verdict is read, and its endpoints."""
