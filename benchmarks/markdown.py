"""Reads the results in `results/`, and lays them out as Markdown tables."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

RESULTS = Path(__file__).with_name("results")
PEER = "flash-attn-4"
NAMES = {"cute": "CuTe", "triton": "Triton", "floor": "Floor"}
PATHS = ("cute", "triton")


def load(name: str) -> dict[str, Any]:
    results: dict[str, Any] = json.loads((RESULTS / f"{name}.json").read_text())
    return results


def markdown(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = ["| " + " | ".join(row) + " |" for row in ([named(x) for x in head], *rows)]
    return "\n".join([lines[0], "|---" * len(head) + "|", *lines[1:]])


def named(text: str) -> str:
    first = text.replace(",", " ").split(" ")[0]
    return NAMES.get(first, first) + text[len(first) :]
