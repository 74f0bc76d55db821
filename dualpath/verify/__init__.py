"""The second opinion: debug mode's cross-check, mismatch dumps and the first-use check."""
