"""What every op shares: declarations, plans, torch registration, settings and GPUs."""
