"""Compiling, caching and launching CuTe kernels. No module here imports the DSL until it runs."""
