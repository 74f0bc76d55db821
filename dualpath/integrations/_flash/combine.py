"""`flash_attn_combine` of versions 3 and 4."""

import torch
from torch import Tensor

from dualpath.ops.checks import FLOATS, check_shape, check_tensor
from dualpath.ops.merge.api import merge_attention


def combine(
    outs: Tensor, lses: Tensor, out: Tensor | None, out_dtype: torch.dtype | None
) -> tuple[Tensor, Tensor]:
    merged, lse = merge_attention(outs, lses, lse_layout="token_major")
    # flash-attn's LSE is a token-major view of head-major memory.
    lse = lse.mT.contiguous().mT
    if out is None:
        return merged.to(out_dtype or merged.dtype), lse
    dtypes = (out_dtype,) if out_dtype else FLOATS
    check_tensor("out", out, dtypes, merged.device, "out_dtype" if out_dtype else "out_partial")
    check_shape("out", out, tuple(merged.shape), "that of one part of out_partial")
    return out.copy_(merged), lse
