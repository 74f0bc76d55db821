"""Speed measurements. Run them from a clone, as `python -m benchmarks.attention`."""
