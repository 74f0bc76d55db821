"""What the backward kernels share: arguments, scheduler, and the passes before and after."""
