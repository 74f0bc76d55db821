"""Rewrites the docs' generated tables and the README's chart from `results/`."""

import re
from pathlib import Path

from benchmarks.markdown import NAMES, PEER, load
from benchmarks.tables import TABLES

_ROOT = Path(__file__).parent.parent
PAGES = (_ROOT / "README.md", _ROOT / "docs" / "benchmarks.md")
_TABLE = re.compile(r"(<!-- generated: (.+?) -->\n).*?(<!-- end -->)", re.DOTALL)
_BARS = {"cute": "#1a62b3", "triton": "#8dbbe8", "torch": "#b9b9b9"}


def refreshed(page: str) -> str:
    return _TABLE.sub(lambda found: f"{found[1]}\n{TABLES[found[2]]()}\n\n{found[3]}", page)


def draw_chart(path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    report = load("attention")
    times = {name: case["us"] for name, case in report["cases"].items() if PEER in case["us"]}
    cases = sorted(times, key=lambda name: times[name][PEER] / times[name]["cute"])
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    axes, width = figure.subplots(), 0.27
    for place, (who, colour) in enumerate(_BARS.items()):
        ran = {i: times[name] for i, name in enumerate(cases) if who in times[name]}
        speeds = [us[PEER] / us[who] for us in ran.values()]
        label = f"dualpath, {NAMES[who]}" if who in NAMES else "torch's varlen attention"
        bars = axes.bar(
            [i + (place - 1) * width for i in ran], speeds, width, color=colour, label=label
        )
        if who == "cute":
            axes.bar_label(bars, fmt="%.2f", fontsize=9, padding=2)
    axes.axhline(1, color="#c0392b", linewidth=1, linestyle="--", label=PEER)
    axes.set_xticks(range(len(cases)), cases, fontsize=9)
    axes.set_ylabel(f"Speed against {PEER}")
    axes.set_title(
        f"Attention forward in BF16 on an {report['card']}; higher is better", fontsize=11
    )
    axes.spines[["top", "right"]].set_visible(False)
    axes.margins(x=0.01, y=0.08)
    axes.legend(frameon=False, loc="upper left", fontsize=9)
    with matplotlib.rc_context({"svg.hashsalt": "dualpath", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> None:
    for page in PAGES:
        page.write_text(refreshed(page.read_text()))
    draw_chart(_ROOT / "docs" / "attention.svg")


if __name__ == "__main__":
    main()
