"""Compiling, caching and launching CuTe kernels. Only `entry` needs the DSL to import."""
