"""Decides which jobs run where and which yield. Pure functions of a `Snapshot`: no SQL or clock."""
