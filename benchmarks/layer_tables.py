"""The tables of whole layers: experts, training with a recipe, and FP4 weights."""

import statistics
from collections.abc import Callable, Iterable
from typing import Any

from benchmarks.markdown import PATHS, load, markdown

_SONIC = "SonicMoE"
_MODELS = {"qwen3": "Qwen3", "gptoss": "gpt-oss", "mixtral": "Mixtral"}


def _summary(ratios: Iterable[float], peer: str) -> str:
    found = list(ratios)
    mean = statistics.geometric_mean(found)
    return f"{mean:.2f}x {peer} over {len(found)} cases, worst {min(found):.2f}x"


def _expert_cases(group: str) -> list[dict[str, Any]]:
    return [case for case in load("moe")["cases"] if case["group"] == group]


def experts_against(path: str, passes: str, group: str = "uniform") -> str:
    peer = _SONIC if path == "cute" else "torch"
    times = (case["values"] for case in _expert_cases(group) if case["case"] == passes)
    return _summary((us[peer] / us[path] for us in times), peer)


def experts(group: str) -> str:
    columns = ("floor", *PATHS, _SONIC, "torch")
    rows = (
        [
            _MODELS[case["model"]],
            case["case"] + ", MiB" * (case["unit"] == "MiB"),
            *(f"{case['values'][x]:.0f}" if x in case["values"] else "-" for x in columns),
        ]
        for case in _expert_cases(group)
    )
    means = (
        f"- {passes.capitalize()}: CuTe is {experts_against('cute', passes, group)}. "
        f"Triton is {experts_against('triton', passes, group)}."
        for passes in ("forward", "forward and backward")
    )
    return "\n".join([markdown(["Model", "Case", *columns], rows), "", *means])


def expert_decodes() -> str:
    def cell(us: dict[str, float], name: str) -> str:
        return f"{us[name]:.0f} ({us['floor'] / us[name]:.2f})" if name in us else "-"

    columns = (*PATHS, "torch")
    rows = (
        [
            _MODELS[case["model"]],
            case["case"],
            f"{case['values']['floor']:.0f}",
            *(cell(case["values"], name) for name in columns),
        ]
        for case in _expert_cases("decode")
    )
    return markdown(["Model", "Tokens, weights", "floor", *columns], rows)


def against_bf16(part: str, name: str) -> str:
    peer = "our BF16" if part == "moe" else "cuBLAS in BF16"
    return _summary((x["us"]["bf16"] / x["us"][name] for x in load("recipes")[part]), peer)


def recipes(part: str, digits: int = 0) -> str:
    """In brackets is BF16's time over that time."""
    cases = load("recipes")[part]
    names, kept = list(cases[0]["us"])[1:], list(cases[0].get("kept", ()))[1:]

    def row(case: dict[str, Any]) -> list[str]:
        us = case["us"]
        return [
            _MODELS.get(case["case"], case["case"]),
            *(f"{time:.{digits}f}" for time in (case["floor"], us["bf16"])),
            *(f"{us[x]:.{digits}f} ({us['bf16'] / us[x]:.2f})" for x in names),
            *(f"{case['kept'][x] / case['kept']['bf16']:.2f}" for x in kept),
        ]

    head = ["Case", "floor", "BF16", *names, *("Memory kept, against BF16" for _ in kept)]
    means = (f"- `{name}`: {against_bf16(part, name)}." for name in names)
    return "\n".join([markdown(head, map(row, cases)), "", *means])


TABLES: dict[str, Callable[[], str]] = {
    "experts": lambda: experts("uniform"),
    "skewed experts": lambda: experts("skewed"),
    "expert decodes": expert_decodes,
    "linear recipe": lambda: recipes("linear"),
    "stack recipe": lambda: recipes("stack"),
    "expert recipe": lambda: recipes("moe"),
    "few rows": lambda: recipes("few-rows", digits=1),
}
