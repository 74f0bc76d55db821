"""Times attention's backward pass on dense batches, beside flash-attn-4 and cuDNN. Needs a GPU."""

import argparse
import contextlib
import functools
import statistics
from typing import Any, NamedTuple

import torch
from rich.console import Console
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import dualpath
from benchmarks import attention, timing
from benchmarks.attention_backward import backward_of, check
from benchmarks.attention_peers import import_peers
from benchmarks.markdown import PATHS
from benchmarks.paths import forced

PEERS = ("flash-attn-4", "cuDNN")


class Shape(NamedTuple):
    batch: int
    tokens: int
    heads: int
    kv_heads: int
    head_dim: int
    causal: bool = False

    def __str__(self) -> str:
        heads, mask = f"{self.heads}/{self.kv_heads}", "causal" if self.causal else "no mask"
        return f"{self.batch} x {self.tokens}; {heads} x {self.head_dim}; {mask}"


# Each batch is large enough to hide every contender's host time.
SHAPES = {
    "GPT-2": Shape(32, 1024, 12, 12, 64, causal=True),
    "Phi-3": Shape(2, 4096, 32, 32, 96, causal=True),
    "Llama 3, short": Shape(32, 512, 32, 8, 128, causal=True),
    "Llama 3, long": Shape(1, 8192, 32, 8, 128, causal=True),
    "Gemma 2": Shape(2, 4096, 16, 8, 256, causal=True),
    "BERT-large": Shape(64, 512, 16, 16, 64),
    "SigLIP": Shape(32, 729, 16, 16, 72),
    "ViT-H": Shape(128, 257, 16, 16, 80),
    "Stable Diffusion 3": Shape(2, 4429, 24, 24, 64),
    "FLUX": Shape(1, 4608, 24, 24, 128),
}


def _cudnn(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        out = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, is_causal=causal, enable_gqa=q.shape[1] != k.shape[1]
        )
    return out.transpose(1, 2)


def _flash_attn_4(module: Any, q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    out: Tensor = module.flash_attn_func(q, k, v, causal=causal)[0]
    return out


def operands(shape: Shape) -> tuple[dict[str, Any], Tensor]:
    """(the arguments with q, k and v as leaves, the output's gradient)."""
    torch.manual_seed(0)
    q, k, v, dout = (
        torch.randn(*shape[:2], heads, shape.head_dim, device="cuda", dtype=torch.bfloat16)
        for heads in (shape.heads, shape.kv_heads, shape.kv_heads, shape.heads)
    )
    leaves = {name: x.requires_grad_() for name, x in zip("qkv", (q, k, v), strict=True)}
    return leaves | {"causal": shape.causal}, dout


def forwards(given: dict[str, Any]) -> dict[str, timing.Function]:
    found = {path: functools.partial(forced, path, dualpath.attention) for path in PATHS}
    if module := import_peers()[0].get(PEERS[0]):
        found[PEERS[0]] = functools.partial(_flash_attn_4, module)
    found[PEERS[1]] = functools.partial(_cudnn)
    return {name: functools.partial(function, **given) for name, function in found.items()}


def measure(shape: Shape) -> tuple[dict[str, float], dict[str, str]]:
    """(the times, why the other contenders were left out)."""
    given, dout = operands(shape)
    reference = backward_of(
        functools.partial(forced, "reference", dualpath.attention, **given), given, dout
    )
    expected, functions, skipped = [x.flatten(0, 1) for x in reference()], {}, {}
    for name, function in forwards(given).items():
        try:
            backward = backward_of(function, given, dout)
            check(name, [x.flatten(0, 1) for x in backward()], expected, [*map(len, expected)])
            functions[name] = backward
        except Exception as error:
            skipped[name] = attention.reason_to_skip(name in PATHS, error)
    return timing.device_times(functions, ms=30, graph=False), skipped


def _first_calls(shape: Shape) -> None:
    given, dout = operands(shape)
    for function in forwards(given).values():
        with contextlib.suppress(Exception):  # It is reported when it fails again.
            backward_of(function, given, dout)()


def against_the_better_peer(cases: dict[str, Any]) -> dict[str, float]:
    """Over the shapes that CuTe and a peer both ran."""
    times = [x["us"] for x in cases.values() if "cute" in x["us"] and x["us"].keys() & PEERS]
    ratios = [min(us[peer] for peer in PEERS if peer in us) / us["cute"] for us in times]
    mean = statistics.geometric_mean(ratios)
    return {"geometric_mean": mean, "worst": min(ratios), "cases": len(ratios)}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.dense_backward", description=__doc__
    )
    options = timing.parse_arguments(parser)
    timing.fill_caches(_first_calls, SHAPES.values())
    report: dict[str, Any] = timing.environment() | {"cases": {}, "skipped": {}}
    for name, shape in SHAPES.items():
        times, skipped = measure(shape)
        report["cases"][f"{name}: {shape}"] = {"us": times}
        report["skipped"] |= {f"{who} on {name}": why for who, why in skipped.items()}
        timing.save(report, options.json)  # A peer's crash then loses nothing.
    report["speedups"] = {"cute against the better peer": against_the_better_peer(report["cases"])}
    attention.show(report, Console())
    timing.save(report, options.json)


if __name__ == "__main__":
    main()
