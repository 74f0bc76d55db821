"""mypy checks this file, to hold the results' types that the public overloads promise."""

from torch import Tensor
from typing_extensions import assert_type

import dualpath
from dualpath import MXFP8, QuantizedTensor


def results(x: Tensor) -> None:
    assert_type(dualpath.varlen_attention(x, x, x, cu_seqlens_q=x, causal=True), Tensor)
    assert_type(dualpath.attention(x, x, x, return_lse=True), tuple[Tensor, Tensor])
    both = dualpath.attention(x, x, x, return_lse=True, return_amax=True)
    assert_type(both, tuple[Tensor, Tensor, Tensor])
    gradients = dualpath.varlen_attention_backward(x, x, x, x, x, x, cu_seqlens_q=x, causal=True)
    assert_type(gradients.dsinks, Tensor | None)
    assert_type(dualpath.activation(x, "gelu"), Tensor)
    assert_type(dualpath.gated_activation(x, "swiglu", MXFP8(), interleave=1), QuantizedTensor)
    assert_type(dualpath.activation_backward(x, x, "gelu", dbias=True), tuple[Tensor, Tensor])


def mistakes(x: Tensor) -> None:
    """mypy reports an ignore that isn't needed, so each of these must be an error."""
    dualpath.attention(x, x, x, casual=True)  # type: ignore[call-overload]
    dualpath.attention(x, x, x, page_table=x)  # type: ignore[call-overload]
    dualpath.gated_activation(x, "swiglu", limit="7")  # type: ignore[call-overload]
