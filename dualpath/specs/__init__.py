"""What `ops`, the reference and both kernel packages agree on: call records and memory layouts."""
