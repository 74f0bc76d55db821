"""Counts the outcomes that workers recorded: a file for each cluster, and a line for each case."""

import collections
import json
import re
from pathlib import Path

OUTCOMES = ("skipped", "unfinished", "passed", "failed")


def read(folder: Path) -> list[dict]:
    """A case that was drawn and has no line is unfinished: its worker died, or time ran out."""
    cases = []
    for path in sorted(folder.glob("*.jsonl"), key=lambda path: int(path.stem)):
        header, *lines = map(json.loads, path.read_text().splitlines())
        lines += [{"outcome": "unfinished"}] * (header["cases"] - len(lines))
        cases += [header | line | {"cluster": int(path.stem)} for line in lines]
    return cases


def pass_rate(cases: list[dict]) -> float:
    """Of the cases that didn't skip themselves. An unfinished one counts against it."""
    outcomes = [case["outcome"] for case in cases if case["outcome"] != "skipped"]
    return outcomes.count("passed") / max(len(outcomes), 1)


def text(cases: list[dict]) -> str:
    groups = collections.defaultdict(list)
    for case in cases:
        version = f"version {case['version']}"
        for name in (f"{version}, {case['test']}", version, "all"):
            groups[name].append(case)
    lines = ["".join(f"{x:>11}" for x in ("sampled", *OUTCOMES, "rate"))]
    for name, members in sorted(groups.items()):
        counts = collections.Counter(case["outcome"] for case in members)
        numbers = "".join(f"{x:>11}" for x in (len(members), *(counts[x] for x in OUTCOMES)))
        lines.append(f"{numbers}{pass_rate(members):>11.1%}  {name}")
    kinds = collections.Counter(_kind(case) for case in cases if case["outcome"] == "failed")
    return "\n".join([*lines, "", *(f"{n:>11}  {kind}" for kind, n in kinds.most_common())])


def _kind(case: dict) -> str:
    message = re.sub(r"(?<!\w)\d[\d.e-]*", "N", case["message"].partition("\n")[0])
    return f"version {case['version']}, {case['where']}: {message[:120]}"
