"""The tables of serving: FP8, pages, decodes, appending and latent attention."""

import statistics
from collections.abc import Callable
from typing import Any

from benchmarks.markdown import PATHS, load, markdown, named

_LARGE = "32/8 heads, 64 x 4096"
_PAGED = ", pages of 16"


def serving(group: str) -> str:
    """In brackets is the speed against the group's baseline."""
    cases = load("serving")[group]
    contenders = dict.fromkeys(name for case in cases.values() for name in case["us"])

    def cell(case: dict[str, Any], name: str) -> str:
        speedup = f" ({case['speedup'][name]:.2f})" if name in case["speedup"] else ""
        return f"{case['us'][name]:.0f}{speedup}" if name in case["us"] else "-"

    rows = ([named(x), *(cell(case, x) for case in cases.values())] for x in contenders)
    return markdown(["", *cases], rows)


def small_pages() -> str:
    rows = [
        [name, layout, *(f"{case['forward'][path]:.0f}" for path in PATHS)]
        for name, layouts in load("attention_features")["cases"].items()
        for layout, case in layouts.items()
        if "backward" not in case
    ]
    return markdown(["Case", "Layout", *PATHS], rows)


def _small_decodes() -> dict[str, dict[str, float]]:
    return {name: us for name, us in load("decode")["cases"].items() if name != _LARGE}


def against_cudnn() -> str:
    ratios = [us["cuDNN"] / us["cute"] for us in _small_decodes().values()]
    mean = statistics.geometric_mean(ratios)
    return f"{mean:.2f}x cuDNN over {len(ratios)} cases, worst {min(ratios):.2f}x"


def small_decodes() -> str:
    columns, cases = ("cute", f"cute{_PAGED}", "cuDNN"), _small_decodes()
    rows = ([name, *(f"{us[x]:.1f}" for x in columns)] for name, us in cases.items())
    paging = max(us[f"cute{_PAGED}"] / us["cute"] for us in cases.values())
    return (
        f"{markdown(['Heads, sequences x keys', *columns], rows)}\n\nAs a geometric mean, CuTe is "
        f"{against_cudnn()}. Pages of 16 cost at most {paging:.2f}x."
    )


def fp8_cache() -> str:
    report, bytes_in_fp8 = load("decode"), 64 * 4096 * 8 * 2 * 128

    def cell(name: str) -> str:
        us, size = report["cases"][_LARGE][name], bytes_in_fp8 * (1 if "FP8" in name else 2)
        return f"{us:.0f} ({size / report['ceilings']['bytes_per_us'] / us:.2f})"

    forms = "", _PAGED, ", FP8 cache", f"{_PAGED}, FP8 cache"
    rows = ([named(path), *(cell(path + form) for form in forms)] for path in PATHS)
    return markdown(["", "BF16", "BF16 in pages of 16", "FP8", "FP8 in pages of 16"], rows)


def steps() -> str:
    def cells(us: dict[str, float], path: str) -> list[str]:
        alone, step = us[f"{path} attention"], us[f"{path} step"]
        return [f"{alone:.1f}", f"{step:.1f} ({step / alone:.2f}x)"]

    cases = load("rotary")["decodes"].items()
    rows = ([name, *(x for path in PATHS for x in cells(us, path))] for name, us in cases)
    columns = (f"{path}, {what}" for path in PATHS for what in ("attention", "step"))
    return markdown(["Sequences x keys", *columns], rows)


def _against(cases: dict[str, Any], limit: str) -> str:
    """In brackets is the limit's time over ours."""
    rows = (
        [name, f"{us[limit]:.0f}", *(f"{us[x]:.0f} ({us[limit] / us[x]:.2f})" for x in PATHS)]
        for name, us in cases.items()
    )
    return markdown(["Case", limit.capitalize(), *PATHS], rows)


TABLES: dict[str, Callable[[], str]] = {
    "fp8": lambda: serving("fp8"),
    "paged": lambda: serving("paged"),
    "decode": lambda: serving("decode"),
    "fp8 decode": lambda: serving("fp8-decode"),
    "mxfp8": lambda: serving("mxfp8"),
    "sequences": lambda: serving("quantize"),
    "small pages": small_pages,
    "small decodes": small_decodes,
    "fp8 cache": fp8_cache,
    "steps": steps,
    "rotary": lambda: _against(load("rotary")["prefills"], "copy"),
    "latent": lambda: _against(load("latent_attention")["cases"], "floor"),
}
