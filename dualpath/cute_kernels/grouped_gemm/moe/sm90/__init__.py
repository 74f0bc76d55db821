"""The expert layer for Hopper."""
