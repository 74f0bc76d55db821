"""Making MXFP8 attention operands."""
