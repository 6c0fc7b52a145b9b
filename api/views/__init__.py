"""Queries that turn stored rows into the API's responses."""
