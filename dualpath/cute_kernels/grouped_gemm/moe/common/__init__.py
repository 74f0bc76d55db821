"""What the expert layer's kernels share."""
