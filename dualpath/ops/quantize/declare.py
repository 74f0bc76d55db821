"""What the declarations of the quantization family have in common.

An op's functions in `validate` and `lower` have the op's own name.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from dualpath.cute_kernels.quantize import launch as cute
from dualpath.formats import FORMATS, encoding_of
from dualpath.ops import kernels, rng
from dualpath.ops.quantize import lower, miniature, samples, sharding, tolerance, validate
from dualpath.ops.quantize.arguments import DequantizeArguments, GatedBackwardArguments
from dualpath.reference import quantize as reference
from dualpath.runtime import library
from dualpath.runtime.registry import Checks, Gradient, Kernel, Op
from dualpath.specs.quantize import DequantizeCall, DequantizeOutputs, FusedCall, FusedOutputs
from dualpath.triton_kernels.quantize import launch as triton
from dualpath.verify import comparison

Args = TypeVar("Args")
Function = Callable[..., object]


def _cute(name: str, objections: Function, run: Function, build: Function) -> Kernel:
    functions = {"objections": objections, "run": run, "build": build}
    return kernels.cute(name, cute, kernels.OF_QUANTIZERS, **functions, may_hang=False)


_FUSED_KERNELS = (
    _cute("quantize", cute.vector_objections, cute.run_vector, cute.vector_build),
    _cute("quantize_general", cute.general_objections, cute.run_general, cute.general_build),
    kernels.triton("quantize", triton.run_fused),
    kernels.reference("quantize", reference.run_fused),
)
_DEQUANTIZE_KERNELS = (
    _cute("dequantize", cute.dequantize_objections, cute.run_dequantize, cute.dequantize_build),
    kernels.triton("dequantize", triton.run_dequantize),
    kernels.reference("dequantize", reference.run_dequantize),
)


def fused(
    function: Function, arguments: type[Args], **fields: Any
) -> Op[Args, FusedCall, FusedOutputs]:
    checks = _checks(function, tolerance.fused_differences, miniature.fused)
    shared = dict(outputs=FusedOutputs, allocate=lower.allocate, kernels=_FUSED_KERNELS)
    return _register(function, arguments, checks=checks, **shared, **fields)


def quantizer(
    function: Function, arguments: type[Args], **fields: Any
) -> Op[Args, FusedCall, FusedOutputs]:
    """For an op that takes an amax and a random state."""
    hooks = dict(prepare=with_rng_state, prepare_shards=sharding.with_global_amax)
    return fused(function, arguments, autocast=autocast, **hooks, **fields)


def activation(
    function: Function, arguments: type[Args], gradient: Gradient
) -> Op[Args, FusedCall, FusedOutputs]:
    hooks = dict(prepare=_with_result_rng_state, prepare_shards=sharding.with_global_result_amax)
    return fused(function, arguments, gradient=gradient, splits=sharding.fused_splits, **hooks)


def dequantize(function: Function) -> Op[DequantizeArguments, DequantizeCall, DequantizeOutputs]:
    return _register(
        function,
        DequantizeArguments,
        outputs=DequantizeOutputs,
        allocate=lower.allocate_dequantized,
        kernels=_DEQUANTIZE_KERNELS,
        splits=sharding.dequantize_splits,
        checks=_checks(function, comparison.exact_differences, miniature.dequantize),
    )


def autocast(args: Any) -> tuple[str, ...]:
    """The quantizers take FP32 as it is, except for the Hadamard transform.

    An activation is computed in FP32 even then, and its kernel rounds the result.
    """
    if getattr(args, "kind", None) is not None:
        return ()
    return ("x",) if isinstance(args.fmt, FORMATS) and encoding_of(args.fmt).hadamard else ()


def _register(function: Function, arguments: type, **fields: Any) -> Any:
    steps = {
        "validate": getattr(validate, function.__name__),
        "lower": getattr(lower, function.__name__),
    }
    return library.register(Op(function, arguments, **steps, **fields))


def _checks(function: Function, differences: Any, small: Any) -> Checks:
    typical, sample = (
        functools.partial(x, function.__name__) for x in (samples.typical, samples.sample)
    )
    variants = samples.variants(function.__name__)
    return Checks(differences, typical, sample, variants, tolerance.check_values, miniature=small)


def with_rng_state(args: Any) -> Any:
    if args.rng_state is not None or args.fmt is None or not encoding_of(args.fmt).stochastic:
        return args
    x = args.dy if args.x is None else args.x
    return args._replace(rng_state=rng.draw_state(x.device))


def _with_result_rng_state(args: Any) -> Any:
    if isinstance(args, GatedBackwardArguments):
        return args._replace(forward=with_rng_state(args.forward))
    return with_rng_state(args)
