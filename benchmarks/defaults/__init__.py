"""The measurements behind the default learning rate. See `python -m benchmarks.defaults -h`."""
