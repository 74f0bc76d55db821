"""A mixture-of-experts layer whose experts are divided among ranks: the public function."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from typing_extensions import Unpack

from dualpath.distributed import groups, routes
from dualpath.formats import QuantizedTensor
from dualpath.ops.checks import integer
from dualpath.ops.grouped_gemm.arguments import stacked_shape
from dualpath.ops.moe import api as local
from dualpath.ops.moe import validate
from dualpath.ops.moe.arguments import MoeArguments
from dualpath.ops.quantize.arguments import GatedParameters
from dualpath.ops.recipes import operands
from dualpath.runtime import frontend, records, torch_private


class MoeOptions(GatedParameters, total=False):
    """The keywords that are passed on to `dualpath.moe`."""

    activation: str
    up_bias: Tensor | None
    down_bias: Tensor | None
    recipe: str | None


def moe(
    x: Tensor,
    up: Tensor | QuantizedTensor,
    down: Tensor | QuantizedTensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    *,
    group: dist.ProcessGroup | None = None,
    max_tokens: int | None = None,
    out: Tensor | None = None,
    **options: Unpack[MoeOptions],
) -> Tensor:
    """`dualpath.moe` for this rank's tokens, with the experts of all the group's ranks.

    No token is dropped, and results are the same on every run. Every rank must call it, even with
    no tokens, and must run the backward pass if any does.

    Args:
        x, expert_weights: `(T, H)` and `(T, K)`. Each rank has its own T.
        up, down: This rank's E experts. The group's rank r has those from `r * E` on.
        expert_ids: `(T, K)`, which count the experts of all ranks. Any other id adds nothing.
        group: The ranks that share the experts. The default is all.
        max_tokens: By default, a token goes only to the ranks that have its experts, and the
            counts are read on the host. Given a bound on any rank's T, nothing is read, and every
            rank sends that many rows to every other. It must be the same on all ranks.
        out, options: As for `dualpath.moe`. Biases are those of this rank's experts.

    Returns:
        `(T, H)`. The gradients of this rank's experts are those of every rank's tokens.
    """
    group = groups.resolve(group)
    fields: dict[str, Any] = {name: value for name, value in options.items() if name != "recipe"}
    args = MoeArguments(x, up, down, expert_ids, expert_weights, out=out, **fields)
    groups.refuse_dtensors(records.tensors(args))
    if options.get("recipe") is None:
        args = frontend.prepared(local.FORWARD, args)
    else:
        args = validate.forward(args._replace(x=operands.autocast(x, up)), has_recipe=True)
    run = _run_uncompiled if max_tokens is None else _run
    total = run(args, options, max_tokens, group)
    return total if out is None else out.copy_(total)


def _run(
    args: MoeArguments, options: MoeOptions, max_tokens: int | None, group: dist.ProcessGroup
) -> Tensor:
    experts = args.up.shape[0] if isinstance(args.up, Tensor) else stacked_shape(args.up)[0]
    ids = args.expert_ids.clamp(-1, group.size() * experts)
    route = _route(args, ids, experts, max_tokens, group)
    # FP32 holds an id exactly, so the ids and their weights travel as one tensor.
    x, routing = route.dispatch(args.x, torch.cat([ids.float(), args.expert_weights.float()], 1))
    own_ids = routing[:, : ids.shape[1]].int() - group.rank() * experts
    results = local.moe(x, args.up, args.down, own_ids, routing[:, ids.shape[1] :], **options)
    return route.combine(results)


# Sizes that follow the routing would make a compiler start again and again.
_run_uncompiled = torch_private.never_compiled(_run)


def _route(
    args: MoeArguments, ids: Tensor, experts: int, max_tokens: int | None, group: dist.ProcessGroup
) -> routes.Exact | routes.Padded:
    (tokens, hidden), tensors = args.x.shape, records.tensors(args)
    trained = {name for name, x in tensors.items() if x.requires_grad and torch.is_grad_enabled()}
    facts = {
        "x's width": hidden,
        "whether x is BF16": args.x.dtype == torch.bfloat16,
        "expert_ids' width": ids.shape[1],
        "the number of experts": experts,
        # These decide which transfers the backward pass has.
        "whether x or expert_weights needs a gradient": bool(trained & {"x", "expert_weights"}),
        "whether any argument needs a gradient": bool(trained),
    }
    if max_tokens is None:
        return routes.Exact(ids // max(experts, 1), facts, group)
    if integer("max_tokens", max_tokens) < tokens:
        raise ValueError(
            f"max_tokens is {max_tokens}, but x has {tokens}; no token is ever dropped"
        )
    if not torch.compiler.is_compiling() and groups.is_checking(args.x):
        groups.check_across(facts | {"max_tokens": max_tokens}, group)
    return routes.Padded(tokens, max_tokens, group)
