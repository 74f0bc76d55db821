"""Quantization, alone or fused with an activation."""

# A model that was pickled after `swap_gated_activations` names the function by this module.
from dualpath.ops.quantize.api import gated_activation as gated_activation
