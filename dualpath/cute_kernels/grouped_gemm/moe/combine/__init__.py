"""The combining kernel of an expert layer, launched by itself."""
