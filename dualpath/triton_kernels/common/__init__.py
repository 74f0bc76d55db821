"""What more than one Triton kernel family uses."""
