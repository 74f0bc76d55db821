"""Low-precision transformer ops, each with a Triton and a CuTe DSL kernel behind one dispatcher."""

from dualpath.dispatch import explain
from dualpath.errors import CrossCheckError, FallbackWarning, UnsupportedError
from dualpath.formats import MXFP4, MXFP8, NVFP4, BlockFP8, QuantizedTensor
from dualpath.ops.attention.api import attention, varlen_attention
from dualpath.ops.attention.backward import varlen_attention_backward
from dualpath.ops.grouped_gemm.api import grouped_gemm
from dualpath.ops.latent_attention.api import latent_attention
from dualpath.ops.linear.api import linear
from dualpath.ops.merge.api import merge_attention
from dualpath.ops.moe.api import moe
from dualpath.ops.quantize.api import (
    activation,
    activation_backward,
    amax,
    dequantize,
    fake_quantize,
    gated_activation,
    gated_activation_backward,
    quantize,
)
from dualpath.ops.quantize_sequences.api import quantize_sequences
from dualpath.ops.rotary.api import append_kv, rotary
from dualpath.runtime.settings import cross_check, force

# isort: split
from dualpath import distributed as distributed
from dualpath import nn as nn
from dualpath.ops import legacy as _legacy  # noqa: F401
from dualpath.ops.recipes import moe as _recipe_moe  # noqa: F401

__version__ = "0.1.0"

__all__ = [
    "MXFP4",
    "MXFP8",
    "NVFP4",
    "BlockFP8",
    "CrossCheckError",
    "FallbackWarning",
    "QuantizedTensor",
    "UnsupportedError",
    "activation",
    "activation_backward",
    "amax",
    "append_kv",
    "attention",
    "cross_check",
    "dequantize",
    "explain",
    "fake_quantize",
    "force",
    "gated_activation",
    "gated_activation_backward",
    "grouped_gemm",
    "latent_attention",
    "linear",
    "merge_attention",
    "moe",
    "quantize",
    "quantize_sequences",
    "rotary",
    "varlen_attention",
    "varlen_attention_backward",
]
