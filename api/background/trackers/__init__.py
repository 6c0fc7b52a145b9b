"""Trackers are fed from SQL by the API, so none of them can touch a job or its devices.

`feeder` runs in a thread for each run, and talks through `child` to a `process` of its own, which
holds the tracker's library: one `*_run` module each.
"""
