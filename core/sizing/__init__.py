"""Estimates a job's memory and disk, and fits the job to a device."""
