"""The ops in plain PyTorch: the oracle for both kernel paths, and what CPU tensors run."""
