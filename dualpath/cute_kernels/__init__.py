"""The CuTe DSL path. Launchers and configs import without the DSL, but kernels need it."""
