"""Markdown tables of the results in `results/`, each under the name that the docs ask for."""

import statistics
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from benchmarks import attention_cases, layer_tables, serving_tables
from benchmarks.host_time import BASELINE
from benchmarks.markdown import NAMES, PATHS, PEER, load, markdown

_CONTENDERS = (*PATHS, PEER, "torch")
_TRAINING_MODES = {
    "eager": "Eager",
    "compile": "`torch.compile(fullgraph=True)`",
    "graph": "One CUDA graph",
}


def _times(us: dict[str, float], columns: Sequence[str], rivals: Sequence[str]) -> list[str]:
    """The fastest of the `rivals` is bold."""
    best = min((name for name in rivals if name in us), key=us.__getitem__)
    cells = (f"{us[name]:.0f}" if name in us else "-" for name in columns)
    return [f"**{x}**" if name == best else x for name, x in zip(columns, cells, strict=True)]


def _speedup(report: dict[str, Any], path: str, peer: str) -> str:
    found = report["speedups"][f"{path} against {peer}"]
    mean, worst = found["geometric_mean"], found["worst"]
    return f"{mean:.2f}x {peer} over {found['cases']} cases, worst {worst:.2f}x"


def _means(report: dict[str, Any], peer: str) -> str:
    cute, triton = _speedup(report, "cute", peer), _speedup(report, "triton", "torch")
    return f"\n\nAs geometric means, CuTe is {cute}. Triton is {triton}."


def attention() -> str:
    report, columns = load("attention"), ("floor", *_CONTENDERS)
    rows = [
        [
            name,
            attention_cases.describe(attention_cases.WORKLOADS[name]),
            *_times(case["us"], columns, _CONTENDERS),
        ]
        for name, case in report["cases"].items()
    ]
    share = statistics.geometric_mean(
        case["us"]["cute"] / case["us"]["triton"] for case in report["cases"].values()
    )
    means = f"{_means(report, PEER)} Triton has {share:.2f} of CuTe's speed."
    return markdown(["Case", "Batch", *columns], rows) + means


def _host_cell(call: str, column: str) -> str:
    times = load("host_time")["host_us"]
    us = times[call].get(column)
    return "-" if us is None else f"{us:.0f} ({us / times[BASELINE]['cute']:.2f}x)"


def host_time() -> str:
    times = load("host_time")["host_us"]
    columns = list(times["varlen_attention"])
    rows = ([call, *(_host_cell(call, column) for column in columns)] for call in times)
    return markdown(["Call", *columns], rows)


def debug_mode() -> str:
    rows = []
    for name, case in load("debug_mode")["cases"].items():
        plain, debug = case["plain_ms"], case["debug_ms"]
        rows.append(
            [name, str(case["tokens"]), f"{plain:.1f}", f"{debug:.1f} ({debug / plain:.1f}x)"]
        )
    return markdown(["Case", "Tokens", "Plain, ms", "Debug mode, ms"], rows)


def _by_case(name: str, columns: Sequence[str], peer: str) -> str:
    report = load(name)
    rows = [[name, *_times(case["us"], columns, columns)] for name, case in report["cases"].items()]
    return markdown(["Case", *columns], rows) + _means(report, peer)


def _mebibytes(size: int | None) -> str:
    return "-" if size is None else str(size >> 20)


def backward() -> str:
    report = load("attention_backward")
    columns = ("floor", "cute", "cute, deterministic", "triton", "auto", PEER, "torch")
    rows = [
        [
            name,
            *_times(case["us"], columns, _CONTENDERS),
            ", ".join(_mebibytes(case["peak_bytes"].get(who)) for who in (*PATHS, PEER)),
        ]
        for name, case in report["cases"].items()
    ]
    head = ["Case", *columns, f"Peak: CuTe, Triton, {PEER}"]
    return markdown(head, rows) + _means(report, PEER)


def against_the_better_peer() -> str:
    return _speedup(load("dense_backward"), "cute", "the better peer")


def dense_backward() -> str:
    columns = (*PATHS, PEER, "cuDNN")
    cases = load("dense_backward")["cases"].items()
    rows = ([*name.split(": "), *_times(case["us"], columns, columns)] for name, case in cases)
    table = markdown(["Model", "Batch", *columns], rows)
    return f"{table}\n\nAs a geometric mean, CuTe is {against_the_better_peer()}."


def random_backward() -> str:
    report, columns = load("random_backward"), ("cute", PEER)
    rows = ([name, *_times(x["us"], columns, columns)] for name, x in report["cases"].items())
    table = markdown(["Case", *columns], rows)
    return f"{table}\n\nAs a geometric mean, CuTe is {_speedup(report, 'cute', PEER)}."


def features() -> str:
    rows = []
    for name, options in load("attention_features")["cases"].items():
        for option, case in options.items():
            if "backward" not in case:
                continue
            totals = {x: case["forward"][x] + case["backward"][x] for x in case["forward"]}
            cells = {x: f"{case['forward'][x]:.0f} / {case['backward'][x]:.0f}" for x in totals}
            peer = next((x for x in totals if x not in PATHS), None)
            theirs = (
                [f"{cells[peer]} ({peer})", f"{totals[peer] / totals['cute']:.2f}x"]
                if peer
                else ["-"] * 2
            )
            rows.append([name, option, *(cells[path] for path in PATHS), *theirs])
    return markdown(["Case", "Option", *PATHS, "Peer", "Both passes, CuTe against it"], rows)


def _of_a_copy(cases: Iterable[dict[str, Any]], path: str) -> str:
    ratios = [case["us"]["copy"] / case["us"][path] for case in cases]
    ends = dict.fromkeys(f"{end(ratios):.2f}" for end in (min, max)) if ratios else ()
    return " to ".join(ends)


def _quantize_cases(headline: bool) -> list[dict[str, Any]]:
    return [x for x in load("quantize")["cases"] if (x["group"] == "headline") == headline]


def quantize_by_shape() -> str:
    rows: dict[tuple[str, str], dict[str, str]] = {}
    for case in _quantize_cases(headline=True):
        shapes = rows.setdefault((case["operation"], case["format"]), {})
        shapes["{} x {}".format(*case["shape"])] = " / ".join(_of_a_copy([case], x) for x in PATHS)
    head = ["CuTe / Triton", "Directions", *shapes]
    return markdown(head, ([*labels, *cells.values()] for labels, cells in rows.items()))


def quantize_by_kind() -> str:
    def kind(case: dict[str, Any]) -> str:
        operation, fmt = case["operation"], case["format"]
        if "dbias" in operation:
            return "with dbias"
        if "alternating" in operation:
            return "SwiGLU with `interleave=1`"
        if operation in ("dequantize", "fake_quantize"):
            return "`dequantize` and `fake_quantize`"
        return "plain results" if fmt == "plain" else "BlockFP8" if "x128" in fmt else "MXFP8"

    rows: dict[str, tuple[list[Any], list[Any]]] = {}
    for case in _quantize_cases(headline=False):
        row = rows.setdefault(f"{case['dtype']}, {kind(case)}", ([], []))
        row["situ" in case["operation"]].append(case)
    head = ["", *(f"{path}{suffix}" for path in PATHS for suffix in ("", ", SiTU-GLU"))]
    cells = ([_of_a_copy(x, path) for path in PATHS for x in row] for row in rows.values())
    return markdown(head, sorted([name, *row] for name, row in zip(rows, cells, strict=True)))


def nvfp4(grouped: bool) -> str:
    def cell(us: dict[str, float], path: str) -> str:
        if grouped:
            return f"{us[f'{path} grouped']:.0f} ({us[f'{path} grouped'] / us[path]:.2f}x)"
        return f"{us[path]:.0f} ({us['copy'] / us[path]:.2f})"

    # A fused activation has a second row, for the two calls that it replaces.
    variants = {"": "", " two calls": ", then quantize"}
    rows = [
        [
            case["workload" if grouped else "operation"] + label,
            case["format"],
            " x ".join(map(str, case["shape"])),
            *(cell(case["us"], path + variant) for path in PATHS),
        ]
        for case in load("nvfp4")["cases"]
        for variant, label in variants.items()
        if (case["operation"] == "grouped") == grouped
        and (not variant or all(path + variant in case["us"] for path in PATHS))
    ]
    return markdown(["Case", "Format", "Shape", *PATHS], rows)


def grouped_gemm(name: str) -> str:
    report, rows = load(name), []
    for kind, means in report["speedups"].items():
        times = {case["case"]: case["us"] for case in report["cases"] if case["kind"] == kind}
        if kind.startswith(("bf16", "weight")):
            rows.append([kind, "torch", *(f"{us['torch']:.0f}" for us in times.values()), ""])
        for path, mean in means.items():
            cells = (f"{us[path]:.0f} ({us['torch'] / us[path]:.2f})" for us in times.values())
            rows.append([kind, NAMES[path], *cells, f"{mean:.2f}"])
    return markdown(["Operands", "Path", *times, "Geometric mean"], rows)


def scale() -> str:
    def growth(runs: list[dict[str, float]]) -> str:
        return ", ".join(f"{runs[1][key] / runs[0][key]:.1f}x" for key in ("us", "peak_bytes"))

    rows = ([name, *map(growth, case.values())] for name, case in load("scale")["cases"].items())
    return markdown(["Time, peak memory", *PATHS], rows)


def training() -> str:
    runs = {(run["mode"], run["attention"]): run for run in load("training")["runs"]}
    rows = []
    for mode, title in _TRAINING_MODES.items():
        pair = runs[mode, "dualpath"], runs[mode, "torch"]
        ours, theirs = (run["losses"] for run in pair)
        rows.append(
            [
                title,
                " / ".join(f"{run['median_step_ms']:.1f}" for run in pair),
                " / ".join(str(run["peak_bytes"] >> 20) for run in pair),
                " / ".join(f"{run['losses'][-1]:.3f}" for run in pair),
                f"{max(abs(a - b) for a, b in zip(ours, theirs, strict=True)):.3f}",
            ]
        )
    figures = ("Median step, ms", "Peak memory, MiB", "Last loss", "Largest gap in loss")
    return markdown(["dualpath / torch", *figures], rows)


def models() -> str:
    cases, columns = load("models")["cases"].values(), ("dualpath", "sdpa", "flash_attention_4")
    rows = [
        [
            case["title"],
            *(f"{case['ms'][x]:.1f}" if x in case["ms"] else "-" for x in columns),
            "{:.2f}x ({:.2f} to {:.2f})".format(case["speedup"], *case["quartiles"]),
        ]
        for case in cases
    ]
    speedups = [case["speedup"] for case in cases]
    mean = statistics.geometric_mean(speedups)
    table = markdown(["Milliseconds", *columns[:2], PEER, "Against sdpa"], rows)
    return (
        f"{table}\n\nAs a geometric mean, dualpath is {mean:.2f}x sdpa, worst {min(speedups):.2f}x."
    )


def headline() -> str:
    def attention_row(title: str, name: str) -> list[str]:
        report = load(name)
        return [title, _speedup(report, "cute", PEER), _speedup(report, "triton", "torch")]

    def row(title: str, unit: str, figure: Callable[[str], float]) -> list[str]:
        return [title, *(f"{figure(path):.2f}{unit}" for path in PATHS)]

    def fp8(path: str) -> float:
        cases = (load("serving")["fp8"][name] for name in ("long-causal", "long-full"))
        return statistics.geometric_mean(case["speedup"][f"{path} FP8"] for case in cases)

    large = [x for x in _quantize_cases(True) if x["format"] == "both" and x["shape"][0] > 2048]
    gemm, fp4 = load("grouped_gemm"), load("nvfp4")["cases"][0]["us"]
    (decode,) = (x["us"] for x in gemm["cases"] if (x["kind"], x["case"]) == ("nvfp4", "decode"))
    speedups = [case["speedup"] for case in load("models")["cases"].values()]
    rows = [
        [
            "Whole transformers models",
            f"{statistics.geometric_mean(speedups):.2f}x sdpa over {len(speedups)} cases, "
            f"worst {min(speedups):.2f}x",
            "-",
        ],
        [
            "An expert layer, forward and backward",
            *(layer_tables.experts_against(path, "forward and backward") for path in PATHS),
        ],
        ["The same, trained in FP8", layer_tables.against_bf16("moe", "blockfp8"), "-"],
        [
            "A stack of linear layers trained in FP8",
            layer_tables.against_bf16("stack", "blockfp8"),
            "-",
        ],
        [
            "A linear layer with NVFP4 weights, 1 to 64 rows",
            layer_tables.against_bf16("few-rows", "nvfp4"),
            "-",
        ],
        ["Small decodes", serving_tables.against_cudnn(), "-"],
        attention_row("Attention forward", "attention"),
        attention_row("The same on random batches", "random_batches"),
        attention_row("Attention backward", "attention_backward"),
        [
            "The same on dense batches, against flash-attn-4 and cuDNN",
            against_the_better_peer(),
            "-",
        ],
        row("FP8 attention, long sequences", "x our BF16", fp8),
        [
            "Quantize and SwiGLU to MXFP8 in both directions, large inputs",
            *(f"{_of_a_copy(large, path)} of a copy's speed" for path in PATHS),
        ],
        row("NVFP4, rowwise", " of a copy's speed", lambda path: fp4["copy"] / fp4[path]),
        row("Grouped GEMM in BF16", "x torch", gemm["speedups"]["bf16"].__getitem__),
        row("The same with NVFP4 weights, decoding", "x", lambda x: decode["torch"] / decode[x]),
        [
            "Host time of an eager attention call, in us and against torch's",
            *(_host_cell("varlen_attention", path) for path in PATHS),
        ],
    ]
    return markdown(["", *PATHS], rows)


TABLES: dict[str, Callable[[], str]] = {
    "headline": headline,
    "host time": host_time,
    "debug mode": debug_mode,
    "attention": attention,
    "random batches": lambda: _by_case("random_batches", _CONTENDERS, PEER),
    "backward": backward,
    "dense backward": dense_backward,
    "random backward": random_backward,
    "features": features,
    **serving_tables.TABLES,
    **layer_tables.TABLES,
    "training": training,
    "models": models,
    "quantize by shape": quantize_by_shape,
    "quantize by kind": quantize_by_kind,
    "nvfp4": lambda: nvfp4(grouped=False),
    "groups": lambda: nvfp4(grouped=True),
    "grouped gemm": lambda: grouped_gemm("grouped_gemm"),
    "scale": scale,
    "attention as sm_120": lambda: _by_case("attention-sm_120", (*PATHS, "torch"), "torch"),
    "backward as sm_120": lambda: _by_case("attention_backward-sm_120", (*PATHS, "torch"), "torch"),
    "grouped gemm as sm_120": lambda: grouped_gemm("grouped_gemm-sm_120"),
}
