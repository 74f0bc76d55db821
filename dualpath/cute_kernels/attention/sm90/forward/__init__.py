"""The attention forward kernel for Hopper."""
