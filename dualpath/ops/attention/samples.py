"""Attention calls for `dualpath info` and `dualpath compare`. Rows in no sequence hold NaN."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor

from dualpath.formats import FP8_DTYPES
from dualpath.runtime import registry, settings
from dualpath.verify.draw import Draw

_HEAD_DIMS = [(64, 64), (128, 128), (192, 128), (256, 256), (72, 72), (20, 20), (512, 512)]
_HEADS = [(2, 2), (8, 2), (3, 1)]
_WINDOWS = [(0, 0), (37, None), (None, 90), (127, 0), (200, 15), (90, -1)]
_ALL_FEATURES: dict[str, Any] = {"key_ranges": True, "alibi": True, "dropout": 0.2}


def variant(head_dim: int, head_dim_v: int | None = None, **options: Any) -> dict[str, Any]:
    plain = {"operands": "16-bit", "page_size": None, "softcap": None, "window": None}
    plain |= dict.fromkeys(_ALL_FEATURES)
    return plain | {"head_dims": (head_dim, head_dim_v or head_dim), "batch": "mixed"} | options


# Between them, the packed and dense variants take every tile shape of both paths.
PACKED_VARIANTS = (
    variant(128, heads=(8, 2), dtype=torch.bfloat16, batch="waves", out=False),
    variant(
        64,
        heads=(3, 1),
        dtype=torch.float16,
        batch="decodes",
        softcap=30.0,
        sinks=True,
        spare_rows=40,
    ),
    variant(128, heads=(8, 2), batch="decodes", page_size=16, spare_rows=40),
    variant(128, heads=(8, 2), batch="decodes", operands="fp8", page_size=64, fp8_out=False),
    variant(128, operands="mxfp8", fp8_out=False),
    variant(64, heads=(8, 2), window=(30, 0), out=True),
    variant(256, operands="fp8", fp8_out=True),
    variant(512, batch="decodes"),
    variant(128, heads=(8, 2), batch="decodes", form_q="lengths", spare_rows=0),
    variant(64, heads=(8, 2), window=(90, -1), **_ALL_FEATURES),
    variant(128, heads=(8, 2), page_size=3, key_ranges=True),
    variant(128, heads=(8, 2), batch="decodes", operands="fp8 cache", page_size=16),
)
DENSE_VARIANTS = (
    variant(192, 128, heads=(8, 2), dtype=torch.bfloat16, padded=True, out=False),
    variant(256, batch="decodes"),
    variant(256),
    variant(72, window=(40, 15)),
    variant(192, 128, operands="mxfp8", fp8_out=False),
    variant(256, operands="mxfp8"),
    variant(192),
    variant(128, **_ALL_FEATURES),
    variant(256, 128),
    variant(20),
)
PACKED_BACKWARD_VARIANTS = (
    variant(128, heads=(8, 2), dtype=torch.bfloat16, batch="waves", deterministic=False),
    variant(64, heads=(8, 2), dtype=torch.float16, batch="few keys", sinks=True, dlse=True),
    variant(192, 128, heads=(3, 1), softcap=30.0, deterministic=True),
    variant(320, window=(40, 15)),
    variant(64, heads=(8, 2), deterministic=True, **_ALL_FEATURES),
)
DENSE_BACKWARD_VARIANTS = (
    variant(64, dtype=torch.bfloat16, window=(30, 0), padded=True, deterministic=True),
    variant(256, sinks=True),
    variant(128, deterministic=False, **_ALL_FEATURES),
    variant(192, 128, dtype=torch.bfloat16, deterministic=False),
)


def typical_dense(device: torch.device) -> dict[str, Any]:
    heads = {"q": 8, "k": 2, "v": 2}
    return {
        name: torch.ones((1, 16, count, 128), dtype=torch.bfloat16, device=device)
        for name, count in heads.items()
    }


def typical_packed(device: torch.device) -> dict[str, Any]:
    given = {name: tensor[0] for name, tensor in typical_dense(device).items()}
    return given | {"seqlens_q": torch.tensor([10, 6], device=device)}


def packed(draw: Draw) -> dict[str, Any]:
    rng, live = draw.rng, []
    given: dict[str, Any] = {"rebase": rng.random() < 0.7}
    for side, lengths in zip("qk", _lengths(draw), strict=True):
        form = draw.option(f"form_{side}", ["lengths", "prefix", "slots"])
        slots = [n + rng.randint(0, 9) * (form == "slots") for n in lengths]
        base = 0 if form == "lengths" else rng.choice([0, 13])
        prefix = list(itertools.accumulate(slots, initial=base))
        dtype = draw.option(f"dtype_{side}", [torch.int32, torch.int64])
        if form != "lengths":
            given[f"cu_seqlens_{side}"] = torch.tensor(prefix, dtype=dtype, device=draw.device)
        if form != "prefix":
            given[f"seqlens_{side}"] = torch.tensor(lengths, dtype=dtype, device=draw.device)
        rows = torch.zeros(prefix[-1] + draw.option("spare_rows", [0, 40, 40]), dtype=torch.bool)
        for entry, length in zip(prefix, lengths, strict=False):
            start = entry - base * given["rebase"]
            rows[start : start + length] = True
        live.append(rows)
    return _operands_and_options(draw, *live) | given


def dense(draw: Draw) -> dict[str, Any]:
    given, live, padded = {}, [], draw.flag("padded")
    for side, lengths in zip("qk", _lengths(draw), strict=True):
        used = torch.tensor(lengths if padded else [max(lengths)] * len(lengths))
        live.append(torch.arange(max(lengths)) < used[:, None])
        if padded:
            given[f"seqlens_{side}"] = used.to(draw.device)
    return _operands_and_options(draw, *live) | given


def any_packed(draw: Draw) -> dict[str, Any]:
    """A `packed` call, which may be paged, in FP8 or in MXFP8."""
    given, page_size = packed(draw), draw.option("page_size", [3, 16, 48, 64, *[None] * 12])
    batch = len(given["seqlens_q"]) if "seqlens_q" in given else len(given["cu_seqlens_q"]) - 1
    if page_size and _operands(draw) != "mxfp8":
        given = _paged(draw, given, batch, page_size)
    return _quantized(draw, given, batch)


def any_dense(draw: Draw) -> dict[str, Any]:
    given = dense(draw)
    return _quantized(draw, given, len(given["q"]))


def operand_of(given: dict[str, Any], name: str) -> dict[str, Any]:
    """The arguments of `quantize_sequences` for one operand of the attention call `given`."""
    side = "q" if name == "q" else "k"
    lengths = {form: given.get(f"{form}_{side}") for form in ("cu_seqlens", "seqlens")}
    return {"x": given[name], "operand": name, "rebase": given.get("rebase", True), **lengths}


def uneven(draw: Draw, x: Tensor, most: int) -> Tensor:
    """Scales each token and each feature by a power of two, in place, so that blocks differ."""
    for shape in (x.shape[-1:], (*x.shape[:-1], 1)):
        x *= (2.0 ** draw.integers(-most, 2, *shape)).to(x)
    return x


def _operands(draw: Draw) -> str:
    return draw.option("operands", ["16-bit", "16-bit", "16-bit", "fp8", "mxfp8", "fp8 cache"])


def _quantized(draw: Draw, given: dict[str, Any], batch: int) -> dict[str, Any]:
    if _operands(draw) == "16-bit":
        return given
    names = "kv" if _operands(draw) == "fp8 cache" else "qkv"
    fp8 = _outputs_of_fp8(draw, given) if "q" in names else {}
    dtype = draw.option("fp8", FP8_DTYPES)
    for name in names:
        if _operands(draw) != "mxfp8":
            shape = draw.rng.choice([(), (batch, given["k"].shape[-2])])
            descale = (0.5 + draw.uniform(*shape)).to(draw.device)
            fp8[name], fp8[f"{name}_descale"] = given[name].to(dtype), descale
            continue
        uneven(draw, given[name], 3)
        with settings.overridden("reference", False):
            fp8[name], fp8[f"{name}_descale"] = registry.find("quantize_sequences").function(
                **operand_of(given, name), dtype=dtype
            )
    return given | fp8 | {"dropout": 0.0}


def _outputs_of_fp8(draw: Draw, given: dict[str, Any]) -> dict[str, Any]:
    options: dict[str, Any] = {"out_dtype": given["q"].dtype, "return_amax": True}
    if draw.flag("fp8_out"):
        options["out_dtype"] = draw.option("out_dtype", FP8_DTYPES)
        options["out_scale"] = torch.tensor(draw.rng.uniform(1, 200), device=draw.device)
    if "out" in given:
        options["out"] = given["out"].to(options["out_dtype"])
    return options


def _paged(draw: Draw, given: dict[str, Any], batch: int, page_size: int) -> dict[str, Any]:
    lengths = torch.tensor([_keys(draw) for _ in range(batch)])
    per_sequence = int(lengths.max()) // page_size + 1
    table = torch.randperm(batch * per_sequence, generator=draw.generator).view(batch, -1)
    unused = (torch.arange(page_size * per_sequence) >= lengths[:, None]).view(-1, page_size)
    paged = {"page_table": table.to(draw.device), "seqlens_k": lengths.to(draw.device)}
    for name in "kv":
        values = draw.normal(*unused.shape, *given[name].shape[1:])
        values[unused] = math.nan
        paged[name] = values[table.flatten().argsort()].to(given[name])
    return given | paged | {"cu_seqlens_k": None, "dropout": 0.0}


def of_backward(forward: str, given: dict[str, Any], draw: Draw) -> dict[str, Any]:
    """Adds the results of the call `given`, and random gradients for them."""
    given = {name: value for name, value in given.items() if name not in ("out", "return_lse")}
    with settings.overridden("reference", False):
        out, lse = registry.find(forward).function(**given, return_lse=True)
    dout, dlse = (draw.normal(*x.shape).to(x) for x in (out, lse))
    given |= {"dout": dout, "out": out, "lse": lse, "deterministic": draw.flag("deterministic")}
    return given | {"dlse": dlse} if draw.flag("dlse", 3) else given


def _batch(draw: Draw) -> str:
    return draw.option("batch", [*["mixed"] * 5, "decodes", "waves", "few keys"])


def _keys(draw: Draw) -> int:
    """A decode has enough keys to be split."""
    if _batch(draw) == "decodes":
        return draw.rng.randint(1100, 1300 if draw.small else 9000)
    return _length(draw, 100 if draw.small or _batch(draw) == "waves" else 1500)


def _length(draw: Draw, longest: int) -> int:
    rng = draw.rng
    return rng.choice([rng.randint(0, 2), rng.randint(3, 70), *[rng.randint(3, longest)] * 2])


def _lengths(draw: Draw) -> tuple[list[int], list[int]]:
    rng, batch = draw.rng, _batch(draw)
    if batch == "decodes":
        queries = [rng.randint(1, 4) for _ in range(1 if draw.small else rng.randint(1, 5))]
        return queries, [_keys(draw) for _ in queries]
    if batch == "few keys":  # In the backward pass, several blocks then share a tile of keys.
        return [rng.randint(260, 300 if draw.small else 3000)], [rng.randint(30, 60)]
    count = rng.randrange(3 if draw.small else 9)
    if batch == "waves" and not draw.small:  # It has more work tiles than a GPU has blocks.
        count = 400
    queries = [rng.randint(70, 100 if draw.small or batch == "waves" else 1500)]
    queries += [_keys(draw) for _ in range(count)]
    keys = [rng.randint(70, queries[0] + 30), *(_keys(draw) for _ in range(count))]
    return queries, queries if rng.random() < 0.5 else keys


def _operands_and_options(draw: Draw, live_q: Tensor, live_k: Tensor) -> dict[str, Any]:
    rng, device, dtype = (
        draw.rng,
        draw.device,
        draw.option("dtype", [torch.bfloat16, torch.float16]),
    )
    head_dim, head_dim_v = draw.option("head_dims", _HEAD_DIMS)
    heads_q, heads_kv = draw.option("heads", _HEADS)

    def operand(live: Tensor, heads: int, size: int) -> Tensor:
        values = draw.normal(*live.shape, heads + draw.flag("spare head"), size)
        values[~live] = math.nan
        return values.to(device, dtype)[..., :heads, :]

    # Aligned top left, a causal decode would see only its first keys.
    aligns = ["bottom_right"] if _batch(draw) == "decodes" else ["bottom_right", "top_left"]
    given: dict[str, Any] = {
        "q": operand(live_q, heads_q, head_dim),
        "k": operand(live_k, heads_kv, head_dim),
        "v": operand(live_k, heads_kv, head_dim_v),
        "causal": rng.random() < 0.5,
        "align": rng.choice(aligns),
        "return_lse": True,
        "lse_layout": draw.option("lse_layout", ["head_major", "token_major"]),
    }
    if window := draw.option("window", _WINDOWS + [None] * 9):
        given["window"] = window
    if softcap := draw.option("softcap", [2.0, 30.0, *[None] * 8]):
        given["softcap"] = softcap
    if draw.flag("sinks", 3):
        given["sinks"] = (3 * draw.normal(heads_q)).to(device)
    given |= _features(draw, live_q, live_k.shape[-1], heads_q)
    if draw.flag("out", 4):
        given["out"] = torch.full(
            (*live_q.shape, heads_q, head_dim_v), 7, dtype=dtype, device=device
        )
    return given


def _features(draw: Draw, live_q: Tensor, key_rows: int, heads: int) -> dict[str, Any]:
    given: dict[str, Any] = {}
    if draw.flag("key_ranges", 5):
        # Runs of queries share a start, and most ranges reach past the sequence's end.
        starts = draw.integers(-20, 60, live_q.numel() // 16 + 1).repeat_interleave(16)
        starts = starts[: live_q.numel()].view(live_q.shape)
        ends = starts + draw.integers(-5, key_rows + 100, *live_q.shape)
        given["key_ranges"] = torch.stack([starts, ends], -1).to(draw.device, torch.int32)
    if draw.flag("alibi", 8):
        given["alibi_slopes"] = (2 ** (-2 - 6 * draw.uniform(heads))).to(draw.device)
    if dropout := draw.option("dropout", [0.1, 0.5, *[None] * 10]):
        given |= {"dropout": dropout, "rng_state": draw.integers(0, 1 << 62, 2).to(draw.device)}
    return given
