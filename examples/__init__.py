"""Scripts to read and run. The tests and benchmarks import some of them."""
