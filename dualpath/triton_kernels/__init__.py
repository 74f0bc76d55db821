"""The portable path. Support rules and launchers import without Triton; kernel modules need it."""
