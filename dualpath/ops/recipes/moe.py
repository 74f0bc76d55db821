"""`moe` with a recipe: six grouped GEMMs on quantized operands.

Gathering tokens and the activation are fused with the quantizers. The backward pass keeps the
tokens as they are, the routing, and the preactivation in FP8, and makes its operands from those.
"""

import functools
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from dualpath.formats import NVFP4, BlockFP8, Format, QuantizedTensor
from dualpath.ops.grouped_gemm.api import sum_groups
from dualpath.ops.grouped_gemm.arguments import stacked_shape
from dualpath.ops.moe import validate
from dualpath.ops.moe.api import DIFFERENTIABLE, FORWARD
from dualpath.ops.moe.arguments import MoeArguments
from dualpath.ops.moe.combine import moe_combine
from dualpath.ops.moe.route import moe_route
from dualpath.ops.quantize.api import as_quantized, gated_activation, quantize
from dualpath.ops.quantize.arguments import GatedParameters
from dualpath.ops.quantize_routed.api import quantize_routed
from dualpath.ops.quantize_routed.arguments import RoutedArguments, has_companion
from dualpath.ops.recipes import gated_gemm, operands, table
from dualpath.ops.recipes.composite import Composite, Forward, Gradients
from dualpath.ops.recipes.table import RECIPES, Recipe
from dualpath.ops.recipes.weights import Weight, plain_part

_SAVED = BlockFP8()


class _Routing(NamedTuple):
    """The choices, sorted by expert as `specs.moe` defines. Those of no expert come last."""

    offsets: Tensor
    sizes: Tensor
    rows: Tensor  # (T, K)
    tokens: Tensor  # This and the next have an entry for each row.
    weights: Tensor


class _Layer(NamedTuple):
    """What the backward pass needs beside tensors."""

    up: Weight
    down: Weight
    needed: Collection[str]
    gate: dict[str, Any]


def moe(args: MoeArguments, recipe: str) -> Tensor:
    name, out = table.known_name(recipe), args.out
    args = args._replace(x=operands.autocast(args.x, args.up), out=None)
    operands.check_input("x", args.x)
    operands.check_weight("up", args.up, name, args.x, "x")
    operands.check_weight("down", args.down, name, args.x, "x")

    def run(own: MoeArguments) -> Tensor:
        return _LAYER(validate.forward(own, has_recipe=True), name)

    return operands.finished(operands.on_shards(FORWARD, args, run, *args), out, args.up, args.down)


def _forward(args: MoeArguments, name: str, needed: Collection[str]) -> Forward:
    x = args.x
    up, down = (Weight.of(getattr(args, each), name, each in needed) for each in ("up", "down"))
    gate = {each: getattr(args, each) for each in GatedParameters.__annotations__}
    gate = {"kind": args.activation} | {key: x for key, x in gate.items() if x is not None}
    shape = args.up.shape if isinstance(args.up, Tensor) else stacked_shape(args.up)
    routing, layer = _route(args, shape[0]), _Layer(up, down, needed, gate)

    rows, kept = _hidden_rows(layer, args, routing)
    terms = down.forward(rows, plain_part(args.down), routing.offsets, args.down_bias, x.dtype)
    out = moe_combine(terms, routing.rows, routing.offsets, routing.weights)
    if not needed:
        return Forward(out)
    bias = ids = None
    if args.down_bias is not None and "expert_weights" in needed:
        bias, ids = args.down_bias, _with_none_last(args.expert_ids, shape[0])
    saved = (
        x if up.is_trained else None,
        plain_part(args.up) if "x" in needed else None,
        plain_part(args.down),
        *(bias, ids, *kept, *routing),
    )
    return Forward(out, saved, functools.partial(_backward, layer))


def _hidden_rows(
    layer: _Layer, args: MoeArguments, routing: _Routing
) -> tuple[QuantizedTensor, tuple[Tensor | None, ...]]:
    """Also returns the preactivation's FP8 elements and scales, if a gradient is needed."""
    (up, _, needed, gate), x = layer, args.x
    recipe = RECIPES[up.recipe]
    fmt = recipe.activations.rowwise
    if up.recipe == gated_gemm.RECIPE:
        given = x, args.up, args.up_bias, routing.offsets, routing.sizes, routing.tokens
        data, scales, *kept = gated_gemm.hidden_rows(
            gated_gemm.Arguments(*given, bool(needed), up.is_trained, **gate)
        )
        return QuantizedTensor(fmt, data.shape, data, scales), tuple(kept)
    rows = _make_rows(recipe, fmt, routing, x, tokens=routing.tokens).quantized
    preactivation = up.forward(rows, plain_part(args.up), routing.offsets, args.up_bias, x.dtype)
    del rows
    if isinstance(fmt, NVFP4):  # It needs the groups, for their amaxes.
        hidden = _make_rows(recipe, fmt, routing, preactivation, **gate).quantized
    else:
        hidden = gated_activation(preactivation, fmt=fmt, **gate)
    saved = quantize(preactivation, _SAVED) if needed else None
    return hidden, (saved.rowwise_data, saved.rowwise_scales) if saved else ()


def _backward(
    layer: _Layer,
    dout: Tensor,
    x: Tensor,
    up: Tensor | None,
    down: Tensor | None,
    down_bias: Tensor | None,
    ids: Tensor,
    preactivation: Tensor,
    scales: Tensor,
    *sorted_choices: Tensor,
) -> Gradients:
    needed, routing, recipe = layer.needed, _Routing(*sorted_choices), RECIPES[layer.up.recipe]
    # The gradient of a sum is an expanded scalar, which the fast kernels don't read.
    dout, offsets, gradients = dout.contiguous(), routing.offsets, {}
    make = functools.partial(_make_rows, recipe, routing=routing)
    if "down_bias" in needed:
        weighted = quantize_routed(dout, tokens=routing.tokens, row_weights=routing.weights).values
        assert weighted is not None
        gradients["down_bias"] = sum_groups(weighted, offsets)
        del weighted

    fmt = recipe.gradients.pick(True, layer.down.is_trained)
    dy = make(fmt, x=dout, tokens=routing.tokens).quantized
    dhidden = layer.down.input_gradient(dy, down, offsets, dout.dtype)
    saved = {"x": preactivation, "x_scales": scales, "row_weights": routing.weights, **layer.gate}
    saved["dhidden"], dsums = dhidden, None
    passes_on = "x" in needed or layer.up.is_trained
    fmt = recipe.gradients.pick("x" in needed, layer.up.is_trained)
    if layer.down.is_trained or "expert_weights" in needed:
        at_once = passes_on and "up_bias" not in needed
        if at_once and has_companion(RoutedArguments(fmt=fmt, gradient=True, **saved)):
            dsums, dots, parts = make(fmt, gradient=True, companion=True, **saved)
            hidden = operands.from_columnwise(
                recipe.activations.columnwise, dhidden.shape, *parts, None, dsums.group_sizes
            )
            del parts
        else:
            hidden, dots, _ = make(recipe.activations.columnwise, **saved)
        if layer.down.is_trained:
            gradients["down"] = layer.down.gradient(dy, hidden, dout.dtype)
        if "expert_weights" in needed:
            assert dots is not None
            dweights = dots.sum(1)[routing.rows]
            if down_bias is not None:
                dweights += pad(dout.float() @ down_bias.float().T, (0, 1)).gather(1, ids.long())
            gradients["expert_weights"] = dweights
        del hidden
    del dy

    if "up_bias" in needed:
        values = quantize_routed(gradient=True, **saved).values
        assert values is not None
        gradients["up_bias"] = sum_groups(values, offsets)
        dsums = _quantized(recipe, fmt, routing, values) if passes_on else None
        del values
    elif passes_on and dsums is None:
        dsums = make(fmt, gradient=True, **saved).quantized
    del saved, dhidden
    if dsums is None:
        return gradients
    if layer.up.is_trained:
        rows = make(recipe.activations.columnwise, x=x, tokens=routing.tokens).quantized
        gradients["up"] = layer.up.gradient(dsums, rows, dout.dtype)
        del rows
    if "x" in needed:
        terms = layer.up.input_gradient(dsums, up, offsets, dout.dtype)
        gradients["x"] = moe_combine(terms, routing.rows, offsets)
    return gradients


def _with_none_last(ids: Tensor, experts: int) -> Tensor:
    """An id of no expert becomes the number of experts."""
    return ids.clamp(-1, experts).remainder(experts + 1)


def _route(args: MoeArguments, experts: int) -> _Routing:
    offsets, *by_choice_and_row = moe_route(args.expert_ids, args.expert_weights, experts)
    return _Routing(offsets, pad(offsets, (1, 0)).diff(), *by_choice_and_row)


class _Rows(NamedTuple):
    quantized: QuantizedTensor
    dots: Tensor | None
    companion: tuple[Tensor | None, ...] = ()  # These are its data and its scales.


def _make_rows(recipe: Recipe, fmt: Format, routing: _Routing, x: Tensor, **given: Any) -> _Rows:
    """Quantizes the rows that `quantize_routed` makes of `x` and `given`."""
    # Rows that have to be cast for the recipe are written out first.
    is_fused = recipe.dtype in (None, given.get("dhidden", x).dtype)
    grouped = {"fmt": fmt, "group_sizes": routing.sizes} if is_fused else {}
    outputs = quantize_routed(x, **given, **grouped)
    if outputs.values is not None:
        return _Rows(_quantized(recipe, fmt, routing, outputs.values), outputs.dots)
    columns = x.shape[1] if "tokens" in given or "gradient" in given else x.shape[1] // 2
    shape = torch.Size((routing.tokens.shape[0], columns))
    companion = outputs.companion_data, outputs.companion_scales
    return _Rows(as_quantized(outputs.fused, fmt, shape), outputs.dots, companion)


def _quantized(recipe: Recipe, fmt: Format, routing: _Routing, values: Tensor) -> QuantizedTensor:
    return quantize(operands.cast(values, recipe), fmt, group_sizes=routing.sizes)


_LAYER = Composite("recipe_moe", MoeArguments, DIFFERENTIABLE, _forward)
