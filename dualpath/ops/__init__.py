"""A package for each op family, which declares its ops and has their public functions."""
