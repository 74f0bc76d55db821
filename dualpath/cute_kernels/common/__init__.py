"""Device code that more than one kernel family uses."""
