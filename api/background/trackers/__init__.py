"""Sends jobs' metrics from SQL to trackers. The API does this, so no tracker can harm a job.

`feeder` runs in one thread per run. Through `child` it talks to a separate `process`, which loads
the tracker's library. Each tracker has a `*_run` module.
"""
