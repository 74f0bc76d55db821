"""Training in low precision: the `recipe` keyword, built from the registered ops."""
