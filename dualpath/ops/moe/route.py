"""The first step of an expert layer as an op of its own, for the layers that recipes assemble."""

from typing import Any

import torch
from torch import Tensor

from dualpath.cute_kernels.grouped_gemm.moe.route import launch as cute
from dualpath.ops import kernels
from dualpath.ops.checks import FLOATS, INTEGERS, check_shape, check_tensor, integer
from dualpath.reference import moe as reference
from dualpath.runtime import frontend, library
from dualpath.runtime.registry import Checks, Op
from dualpath.specs.grouped_gemm import MAX_EXTENT
from dualpath.specs.moe import RouteCall, Routing
from dualpath.triton_kernels.grouped_gemm.moe import launch as triton
from dualpath.verify.comparison import exact_differences
from dualpath.verify.draw import Draw


def moe_route(expert_ids: Tensor, expert_weights: Tensor, experts: int) -> Routing:
    """Sorts the choices by expert, as `specs.moe` defines."""
    return frontend.call(OP, RouteCall(expert_ids, expert_weights, experts))


def _validate(call: RouteCall) -> RouteCall:
    ids, weights, experts = call
    check_tensor("expert_ids", ids, INTEGERS, None, "expert_ids")
    if ids.ndim != 2 or ids.numel() > MAX_EXTENT:
        raise ValueError(
            f"expert_ids has shape {tuple(ids.shape)}; it must be a matrix of up to {MAX_EXTENT} "
            "choices"
        )
    check_tensor("expert_weights", weights, FLOATS, ids.device, "expert_ids")
    check_shape("expert_weights", weights, tuple(ids.shape), "that of expert_ids")
    if isinstance(experts, bool) or not 0 <= integer("experts", experts) <= MAX_EXTENT:
        raise ValueError(f"experts is {experts}; it must be from 0 to {MAX_EXTENT}")
    return call


def _sample(draw: Draw) -> dict[str, Any]:
    rng = draw.rng
    experts, top_k = rng.choice((3, 40, 300)), rng.choice((1, 2, 6))
    shape = rng.randint(20, 100 if draw.small else 9000), top_k
    ids = draw.integers(-1, experts + 1, *shape).to(draw.option("ids", INTEGERS))
    weights = draw.normal(*shape).to(draw.option("weights", FLOATS))
    tensors = {"expert_ids": ids, "expert_weights": weights}
    return {name: x.to(draw.device) for name, x in tensors.items()} | {"experts": experts}


def _small(device: torch.device) -> dict[str, Any]:
    return _sample(
        Draw(0, device, fixed={"ids": torch.int64, "weights": torch.float32}, small=True)
    )


OP = library.register(
    Op[RouteCall, RouteCall, Routing](
        moe_route,
        arguments=RouteCall,
        outputs=Routing,
        validate=_validate,
        allocate=RouteCall.allocate,
        kernels=(
            kernels.cute("moe_route", cute, kernels.ON_NVIDIA_GPUS, may_hang=False),
            kernels.triton("moe_route", triton.run_route),
            kernels.reference("moe_route", reference.run_route),
        ),
        checks=Checks(
            exact_differences,
            typical=_small,
            sample=_sample,
            variants=[
                {"ids": torch.int64, "weights": torch.float32},
                {"ids": torch.int32, "weights": torch.bfloat16},
            ],
            miniature=lambda call: RouteCall(**_small(call.device)),
        ),
    )
)
