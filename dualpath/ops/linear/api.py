"""`linear`, as a grouped GEMM of one group."""

import math

import torch
from torch import Tensor

from dualpath.formats import QuantizedTensor
from dualpath.ops.grouped_gemm.api import grouped_gemm
from dualpath.ops.grouped_gemm.arguments import GemmArguments
from dualpath.ops.linear.sharding import LinearArguments, Sharded
from dualpath.ops.recipes import gemm, operands, table
from dualpath.runtime import registry, torch_private, tracing

_FEW_ROWS = 256
# CUDA graphs read these, so they are never freed.
_constants: dict[torch.device, tuple[Tensor, ...]] = {}


def linear(
    x: Tensor,
    weight: Tensor | QuantizedTensor,
    bias: Tensor | None = None,
    *,
    recipe: str | None = None,
) -> Tensor:
    """`x @ weight.T + bias`. With a plain weight and no recipe, this is torch's `linear`.

    Args:
        x: `(..., K)`, in BF16 or FP16, or FP32 under autocast. The result has its dtype.
        weight: `(N, K)`: a tensor, which with a recipe may be FP32, or quantized rowwise.
        bias: `(N,)`. It is added to the FP32 sums.
        recipe: "blockfp8", "mxfp8" or "nvfp4". The forward, input-gradient and weight-gradient
            GEMMs then run on operands in that format, and only a quantized copy of `x` is saved.
    """
    if recipe is None and not isinstance(weight, QuantizedTensor):
        return torch.nn.functional.linear(x, weight, bias)
    name = None if recipe is None else table.known_name(recipe)
    args = LinearArguments(operands.autocast(x, weight), weight, bias, name)
    _validate(args)
    return operands.on_shards(Sharded, args, _linear, x, weight, bias)


def _as_grouped_gemm(
    x: Tensor,
    weight: Tensor | QuantizedTensor,
    bias: Tensor | None = None,
    *,
    recipe: str | None = None,
) -> tuple[registry.AnyOp, GemmArguments]:
    """What `explain` describes. No support rule reads the offsets' values."""
    if recipe is not None:
        raise ValueError(
            "with a recipe, linear is several ops; explain quantize or grouped_gemm instead"
        )
    if not isinstance(weight, QuantizedTensor):
        raise ValueError(
            "with a plain weight and no recipe, linear is torch's own and takes no dualpath kernel"
        )
    x = operands.autocast(x, weight)
    _validate(LinearArguments(x, weight, bias, None))
    op, rows = registry.find(grouped_gemm), x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    offsets = rows.new_empty(1, dtype=torch.int32)
    return op, op.bind(rows, weight, offsets, bias=None if bias is None else bias[None])


registry.WRAPPERS[linear] = _as_grouped_gemm


def _validate(args: LinearArguments) -> None:
    x, weight, bias, recipe = args
    operands.check_input("x", x)
    if recipe is not None:
        operands.check_weight("weight", weight, recipe, x, "x")
    if x.ndim == 0 or len(weight.shape) != 2 or weight.shape[1] != x.shape[-1]:
        raise ValueError(
            f"x has shape {tuple(x.shape)} and weight has {tuple(weight.shape)}; they must be "
            "(..., K) and (N, K)"
        )
    operands.check_bias("bias", bias, (weight.shape[0],), x, "x")


def _linear(args: LinearArguments) -> Tensor:
    x, weight, bias, recipe = args
    rows = x if x.ndim == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    if recipe is None:
        out = grouped_gemm(rows, weight, _offsets(rows), bias=None if bias is None else bias[None])
    else:
        out = gemm.multiply(gemm.Arguments(rows, weight, x.dtype, None, bias), recipe)
        out = operands.finished(out, None, weight)
    return out if x.ndim == 2 else out.view(*x.shape[:-1], weight.shape[0])


def _offsets(rows: Tensor) -> Tensor:
    """With few rows, a kernel that fills in the offsets would add much to the GEMM's time."""
    is_traced = torch.compiler.is_compiling() or torch_private.is_watching()
    if is_traced or type(rows) not in tracing.PLAIN_TENSORS or rows.shape[0] > _FEW_ROWS:
        return gemm.one_group(rows)
    if rows.device not in _constants:
        if torch_private.is_captured(rows):
            return gemm.one_group(rows)
        _constants.setdefault(rows.device, _make_constants(rows.device))
    return _constants[rows.device][rows.shape[0]]


@torch.inference_mode(False)
def _make_constants(device: torch.device) -> tuple[Tensor, ...]:
    """The copy ends before this returns, so any stream may read them. Each is 16-byte aligned."""
    counts = torch.tensor([[n] * 4 for n in range(_FEW_ROWS + 1)], dtype=torch.int32, device=device)
    return counts[:, :1].unbind()
