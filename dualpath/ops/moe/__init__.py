"""A mixture-of-experts layer."""
