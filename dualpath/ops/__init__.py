"""One module per op family: validation, allocation, registration with torch, and tolerance."""
