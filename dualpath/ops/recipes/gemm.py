"""The three GEMMs of a linear layer, dense or grouped, on quantized operands."""

import functools
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from dualpath.formats import NVFP4, QuantizedTensor
from dualpath.ops import rng
from dualpath.ops.grouped_gemm.api import sum_groups
from dualpath.ops.quantize.api import activation_backward, quantize
from dualpath.ops.recipes import operands
from dualpath.ops.recipes.composite import Composite, Forward, Gradients
from dualpath.ops.recipes.table import RECIPES
from dualpath.ops.recipes.weights import Weight, plain_part
from dualpath.runtime import captures, torch_private
from dualpath.runtime.frontend import Steps
from dualpath.runtime.tracing import PLAIN_TENSORS

# Transposed data has lines as long as the row count, and fast kernels need them 16-byte aligned.
_ALIGNED_ROWS = 32
_MOST_KEPT_COUNTS = 64


class Arguments(NamedTuple):
    x: Tensor  # (M, K)
    weight: Tensor | QuantizedTensor  # (G, N, K), or (N, K) without offsets
    out_dtype: torch.dtype
    offsets: Tensor | None = None
    bias: Tensor | None = None  # (G, N), or (N,) without offsets


class _Layer(NamedTuple):
    """What the backward pass needs beside tensors."""

    weight: Weight
    needed: Collection[str]
    columns: int
    dtype: torch.dtype


def one_group(x: Tensor) -> Tensor:
    """The offsets, and the sizes, that put all of a matrix's rows in one group."""
    rows, is_traced = x.shape[0], torch.compiler.is_compiling() or torch_private.is_watching()
    queue = None if is_traced or type(x) not in PLAIN_TENSORS else captures.queue_of(x)
    if queue is None or queue.capture is not None:
        return x.new_full((1,), rows, dtype=torch.int32)
    return _kept_count(rows, x.device, queue)


@functools.lru_cache(_MOST_KEPT_COUNTS)
def _kept_count(rows: int, device: torch.device, queue: captures.Queue) -> Tensor:
    """It serves only the queue that filled it, so no graph reads it and it may be freed."""
    with torch.inference_mode(False):
        return torch.full((1,), rows, dtype=torch.int32, device=device)


def _forward(args: Arguments, name: str, needed: Collection[str]) -> Forward:
    x, bias, offsets = args.x, args.bias, args.offsets
    weight, plain = Weight.of(args.weight, name, "weight" in needed), plain_part(args.weight)
    if offsets is None:
        offsets, bias, rows = one_group(x), None if bias is None else bias[None], x.shape[0]
        # A group's lines are padded. A symbolic count takes that way too, so as to add no guard.
        is_aligned = isinstance(rows, int) and rows % _ALIGNED_ROWS == 0
        sizes = offsets if weight.is_trained and not is_aligned else None
    else:
        sizes = pad(offsets, (1, 0)).cummax(0).values.diff()
    operand = weight.looked_up(plain, backward=False)
    out, *parts = _FORWARD(
        _Operands(x, *operand, offsets, sizes, bias, args.out_dtype, weight.is_trained)
    )
    layer = _Layer(weight, needed, x.shape[1], x.dtype)
    saved = plain if "x" in needed else None, args.offsets, *parts
    return Forward(out, saved, functools.partial(_backward, layer))


def _backward(
    layer: _Layer, dout: Tensor, plain: Tensor | None, given: Tensor | None, *parts: Tensor | None
) -> Gradients:
    (weight, needed, columns, dtype), sizes, is_dense = layer, parts[-1], given is None
    # Other calls share a dense layer's offsets, so no hook on saved tensors may get them.
    offsets = one_group(dout) if given is None else given
    # The gradient of a sum is an expanded scalar, which the fast kernels don't read.
    dout, fmt = dout.contiguous(), RECIPES[weight.recipe].gradients.both
    dx = dweight = dbias = None
    if "x" in needed or weight.is_trained:
        is_fp4 = isinstance(fmt, NVFP4)
        wanted = "x" in needed, weight.is_trained, "bias" in needed and sizes is None and not is_fp4
        rng_state = rng.draw_state(dout.device) if is_fp4 else None
        operand = weight.looked_up(plain, backward=True)
        dx, dweight, dbias = _BACKWARD(
            _Upstream(dout, *operand, offsets, rng_state, columns, dtype, *wanted, *parts)
        )
    if "bias" in needed and dbias is None:
        dbias = dout.sum(0) if is_dense else sum_groups(dout, offsets)
    dweight = dweight[0] if is_dense and dweight is not None else dweight
    return {"x": dx, "weight": dweight, "bias": dbias}


class _Operands(NamedTuple):
    x: Tensor
    weight: Weight
    plain: Tensor | None
    offsets: Tensor
    sizes: Tensor | None
    bias: Tensor | None
    out_dtype: torch.dtype
    saves_x: bool


def _recipe_forward(args: _Operands) -> tuple[Any, ...]:
    """Returns the result, and then the parts of `x` that the weight gradient needs."""
    recipe = RECIPES[args.weight.recipe]
    fmt = recipe.activations.pick(True, args.saves_x)
    x = quantize(operands.cast(args.x, recipe), fmt, group_sizes=args.sizes)
    out = args.weight.forward(x, args.plain, args.offsets, args.bias, args.out_dtype)
    return out, *operands.columnwise_parts(x)


class _Upstream(NamedTuple):
    dout: Tensor
    weight: Weight
    plain: Tensor | None
    offsets: Tensor
    rng_state: Tensor | None
    columns: int
    dtype: torch.dtype
    wants_dx: bool
    wants_dweight: bool
    wants_dbias: bool
    x_data: Tensor | None
    x_scales: Tensor | None
    x_amax: Tensor | None
    sizes: Tensor | None


def _recipe_backward(args: _Upstream) -> tuple[Tensor | None, ...]:
    dout, weight, recipe = args.dout, args.weight, RECIPES[args.weight.recipe]
    fmt = recipe.gradients.pick(args.wants_dx, args.wants_dweight)
    dx = dweight = dbias = None
    if args.wants_dbias:
        dy, dbias = activation_backward(dout, None, "identity", fmt, dbias=True)
    else:
        cast = operands.cast(dout, recipe)
        dy = quantize(cast, fmt, group_sizes=args.sizes, rng_state=args.rng_state)
    if args.wants_dx:
        dx = weight.input_gradient(dy, args.plain, args.offsets, args.dtype)
    if args.wants_dweight:
        shape: Any = dout.shape[0], args.columns
        parts = args.x_data, args.x_scales, args.x_amax, args.sizes
        x = operands.from_columnwise(recipe.activations.columnwise, shape, *parts)
        dweight = weight.gradient(dy, x, args.dtype)
    return dx, dweight, dbias


_FORWARD, _BACKWARD = Steps(_recipe_forward, _Operands), Steps(_recipe_backward, _Upstream)
multiply = Composite("recipe_gemm", Arguments, ("x", "weight", "bias"), _forward)
