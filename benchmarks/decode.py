"""Times small decodes beside cuDNN, and 16-bit queries over an FP8 cache. Needs a GPU."""

import argparse
import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from benchmarks import attention as forward
from benchmarks import attention_cases, serving_cases, timing
from benchmarks.attention_peers import Arguments
from benchmarks.markdown import PATHS

SIZES = [(1, 1024), (1, 8192), (1, 32768), (4, 4096), (8, 1024), (8, 8192), (8, 32768)]
SMALL = [(*heads, *size) for heads in ((8, 1), (64, 8)) for size in SIZES]
_LARGE = (32, 8, 64, 4096)
_PAGE_SIZE = 16

Layer = Callable[[Arguments], Tensor]


def _arguments(heads_q: int, heads_kv: int, batch: int, keys: int) -> Arguments:
    spec = {"heads_q": heads_q, "heads_kv": heads_kv, "head_dim": 128, "causal": True}
    return attention_cases.build(
        spec | {"q_lens": [1] * batch, "kv_lens": [keys] * batch}
    ).arguments


def _over_fp8_cache(given: Arguments) -> Arguments:
    return serving_cases.in_fp8(given) | {"q": given["q"], "q_descale": None}


def _cudnn(given: Arguments) -> Tensor:
    q, k, v = (given[x].unflatten(0, (len(given["q"]), -1)).transpose(1, 2) for x in "qkv")
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return scaled_dot_product_attention(q, k, v, enable_gqa=True)[:, :, 0]


def _time_per_layer(layer: Layer, given: Arguments) -> float:
    def on_copies() -> timing.Function:
        return functools.partial(layer, given | {name: given[name].clone() for name in "qkv"})

    return timing.time_per_layer(on_copies, given["k"].nbytes + given["v"].nbytes)


def _contenders(case: tuple[int, int, int, int]) -> dict[str, tuple[Layer, Arguments]]:
    given = _arguments(*case)
    paged = serving_cases.in_pages(given, _PAGE_SIZE)
    forms = {"": given, f", pages of {_PAGE_SIZE}": paged}
    if case == _LARGE:
        forms |= {f"{name}, FP8 cache": _over_fp8_cache(each) for name, each in forms.items()}
    paths = PATHS if case == _LARGE else ["cute"]
    ours = {
        path + name: (functools.partial(forward.on_path, path), each)
        for path in paths
        for name, each in forms.items()
    }
    return {**ours, "cuDNN": (_cudnn, given)}


def measure(case: tuple[int, int, int, int]) -> dict[str, float]:
    times = {}
    for name, (layer, given) in _contenders(case).items():
        if not name.startswith("triton"):  # The others are checked against it.
            forward.check(name, layer(given), forward.on_path("triton", given), len(given["q"]))
        times[name] = _time_per_layer(layer, given)
    return times


def _first_call(job: tuple[tuple[int, int, int, int], int]) -> None:
    layer, given = list(_contenders(job[0]).values())[job[1]]
    layer(given)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.decode", description=__doc__)
    options = timing.parse_arguments(parser)
    jobs = [*((SMALL[0], i) for i in range(2)), *((_LARGE, i) for i in range(8))]
    timing.fill_caches(_first_call, jobs)
    report: dict[str, Any] = timing.environment() | {"ceilings": timing.ceilings(), "cases": {}}
    for case in (_LARGE, *SMALL):
        name = "{}/{} heads, {} x {}".format(*case)
        report["cases"][name] = times = measure(case)
        timing.save(report, options.json)
        print(name, {who: round(us, 1) for who, us in times.items()})


if __name__ == "__main__":
    main()
