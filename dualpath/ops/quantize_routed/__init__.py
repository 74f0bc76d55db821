"""Making and quantizing the rows of an expert layer that trains with a recipe."""
