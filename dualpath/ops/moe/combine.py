"""The last step of an expert layer as an op of its own, for the layers that recipes assemble."""

from typing import Any

import torch
from torch import Tensor

from dualpath.cute_kernels.grouped_gemm.moe.combine import launch as cute
from dualpath.ops import kernels
from dualpath.ops.checks import HALVES, check_fixed_dtype, check_shape, check_tensor
from dualpath.reference import moe as reference
from dualpath.runtime import frontend, library
from dualpath.runtime.registry import Checks, Op
from dualpath.specs.grouped_gemm import MAX_EXTENT, GemmOutputs
from dualpath.specs.moe import CombineCall
from dualpath.triton_kernels.grouped_gemm.moe import launch as triton
from dualpath.verify.comparison import Difference, Result, differences
from dualpath.verify.draw import Draw


def moe_combine(
    terms: Tensor, rows: Tensor, offsets: Tensor, row_weights: Tensor | None = None
) -> Tensor:
    """Adds up each token's rows of `terms`, as `specs.moe.CombineCall` defines."""
    return frontend.call(OP, CombineCall(terms, rows, offsets, row_weights)).out


def _validate(call: CombineCall) -> CombineCall:
    terms = call.terms
    check_tensor("terms", terms, HALVES, None, "terms")
    for name in ("rows", "offsets"):
        check_fixed_dtype(name, getattr(call, name), torch.int32, terms.device, "terms")
    for name, ndim in (("terms", 2), ("rows", 2), ("offsets", 1)):
        shape = tuple(getattr(call, name).shape)
        if len(shape) != ndim or any(extent > MAX_EXTENT for extent in shape):
            raise ValueError(
                f"{name} has shape {shape}; it needs {ndim} axes of up to {MAX_EXTENT}"
            )
    check_shape("terms", terms, (call.rows.numel(), terms.shape[1]), "a row for each choice")
    if call.row_weights is not None:
        check_fixed_dtype("row_weights", call.row_weights, torch.float32, terms.device, "terms")
        check_shape("row_weights", call.row_weights, (terms.shape[0],), "one for each row")
    return call


def _lower(call: CombineCall) -> CombineCall:
    return CombineCall._make(x if x is None or x.is_contiguous() else x.contiguous() for x in call)


def _allocate(call: CombineCall) -> GemmOutputs:
    return GemmOutputs(call.terms.new_empty((call.rows.shape[0], call.terms.shape[1])))


def _differences(call: CombineCall, first: Result, second: Result) -> list[Difference]:
    """Each path adds a token's rows in its own order."""
    allowed = 2**-23 * call.rows.shape[1] * reference.terms_by_choice(call).abs().sum(1)
    return differences("out", first.outputs.out, second.outputs.out, allowed)


def _sample(draw: Draw) -> dict[str, Any]:
    rng, dtype = draw.rng, draw.option("dtype", HALVES)
    tokens, top_k = rng.randint(20, 40 if draw.small else 900), draw.option("top_k", (1, 2, 6))
    rows, columns = tokens * top_k, 8 * rng.randint(2, 20) + draw.flag("ragged", 5)
    given = {
        "terms": draw.normal(rows, columns).to(dtype),
        "rows": draw.uniform(rows).argsort().view(tokens, top_k).int(),
        "offsets": torch.tensor([3, rows - rng.randrange(rows // 4)], dtype=torch.int32),
    }
    given |= {"row_weights": draw.normal(rows)} if draw.flag("weighted") else {}
    return {name: tensor.to(draw.device) for name, tensor in given.items()}


def _small(device: torch.device, dtype: torch.dtype = HALVES[0], weighted: bool = True) -> Any:
    fixed = {"dtype": dtype, "weighted": weighted, "top_k": 6, "ragged": False}
    return _sample(Draw(0, device, fixed=fixed, small=True))


def _miniature(call: CombineCall) -> CombineCall:
    return CombineCall(**_small(call.device, call.terms.dtype, call.row_weights is not None))


OP = library.register(
    Op[CombineCall, CombineCall, GemmOutputs](
        moe_combine,
        arguments=CombineCall,
        outputs=GemmOutputs,
        validate=_validate,
        lower=_lower,
        allocate=_allocate,
        kernels=(
            kernels.cute("moe_combine", cute, kernels.ON_NVIDIA_GPUS, may_hang=False),
            kernels.triton("moe_combine", triton.run_combine),
            kernels.reference("moe_combine", reference.run_combine),
        ),
        checks=Checks(
            _differences,
            typical=_small,
            sample=_sample,
            variants=[{"weighted": flag, "ragged": False} for flag in (True, False)],
            miniature=_miniature,
        ),
    )
)
