"""Supervises plans, jobs and chat requests."""
