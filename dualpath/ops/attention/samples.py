"""Attention calls for `dualpath info` and `dualpath compare`. Rows in no sequence hold NaN."""

import itertools
import math
import random
from typing import Any

import torch
from torch import Tensor

from dualpath.formats import FP8_DTYPES
from dualpath.runtime import registry, settings

_HEAD_DIMS = [(64, 64), (128, 128), (192, 128), (256, 256), (72, 72), (20, 20), (512, 512)]
_HEADS = [(2, 2), (8, 2), (3, 1)]


def typical_dense(device: torch.device) -> dict[str, Any]:
    heads = {"q": 8, "k": 2, "v": 2}
    return {
        name: torch.ones((1, 16, count, 128), dtype=torch.bfloat16, device=device)
        for name, count in heads.items()
    }


def typical_packed(device: torch.device) -> dict[str, Any]:
    given = {name: tensor[0] for name, tensor in typical_dense(device).items()}
    return given | {"seqlens_q": torch.tensor([10, 6], device=device)}


def packed(rng: random.Random, device: torch.device) -> dict[str, Any]:
    given: dict[str, Any] = {"rebase": rng.random() < 0.7}
    live = []
    for side, lengths in zip("qk", _lengths(rng, device), strict=True):
        form = rng.choice(["lengths", "prefix", "slots"])
        slots = [n + rng.randint(0, 9) * (form == "slots") for n in lengths]
        base = 0 if form == "lengths" else rng.choice([0, 13])
        prefix = list(itertools.accumulate(slots, initial=base))
        dtype = rng.choice([torch.int32, torch.int64])
        if form != "lengths":
            given[f"cu_seqlens_{side}"] = torch.tensor(prefix, dtype=dtype, device=device)
        if form != "prefix":
            given[f"seqlens_{side}"] = torch.tensor(lengths, dtype=dtype, device=device)
        rows = torch.zeros(prefix[-1] + rng.choice([0, 40]), dtype=torch.bool)
        for entry, length in zip(prefix, lengths, strict=False):
            start = entry - base * given["rebase"]
            rows[start : start + length] = True
        live.append(rows)
    return _operands_and_options(rng, device, *live) | given


def dense(rng: random.Random, device: torch.device) -> dict[str, Any]:
    given, live = {}, []
    padded = rng.random() < 0.5
    for side, lengths in zip("qk", _lengths(rng, device), strict=True):
        used = torch.tensor(lengths if padded else [max(lengths)] * len(lengths))
        live.append(torch.arange(max(lengths)) < used[:, None])
        if padded:
            given[f"seqlens_{side}"] = used.to(device)
    return _operands_and_options(rng, device, *live) | given


def any_packed(rng: random.Random, device: torch.device) -> dict[str, Any]:
    """A `packed` call, which may be paged, in FP8 or in MXFP8."""
    given = packed(rng, device)
    if rng.random() < 0.2:
        return _in_mxfp8(rng, given)
    batch = len(given["seqlens_q"]) if "seqlens_q" in given else len(given["cu_seqlens_q"]) - 1
    if rng.random() < 0.25:
        given = _paged(rng, given, batch)
    return _in_fp8(rng, given, batch) if rng.random() < 0.25 else given


def any_dense(rng: random.Random, device: torch.device) -> dict[str, Any]:
    given = dense(rng, device)
    if rng.random() < 0.2:
        return _in_mxfp8(rng, given)
    return _in_fp8(rng, given, len(given["q"])) if rng.random() < 0.25 else given


def typical_sequences(device: torch.device) -> dict[str, Any]:
    return _operand_of(typical_packed(device), "q")


def sequences(rng: random.Random, device: torch.device) -> dict[str, Any]:
    """A call of `quantize_sequences`."""
    given = _operand_of(rng.choice([packed, packed, dense])(rng, device), rng.choice("qkv"))
    return given | {"x": _uneven(rng, given["x"], 8), "dtype": rng.choice(FP8_DTYPES)}


def _operand_of(given: dict[str, Any], name: str) -> dict[str, Any]:
    side = "q" if name == "q" else "k"
    lengths = {form: given.get(f"{form}_{side}") for form in ("cu_seqlens", "seqlens")}
    return {"x": given[name], "operand": name, "rebase": given.get("rebase", True), **lengths}


def _uneven(rng: random.Random, x: Tensor, most: int) -> Tensor:
    """Scales each token and each feature by a power of two, in place, so that blocks differ."""
    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    for shape in (x.shape[-1:], (*x.shape[:-1], 1)):
        x *= (2.0 ** torch.randint(-most, 2, shape, generator=generator)).to(x)
    return x


def _in_mxfp8(rng: random.Random, given: dict[str, Any]) -> dict[str, Any]:
    fp8, dtype = _outputs_of_fp8(rng, given), rng.choice(FP8_DTYPES)
    for name in "qkv":
        _uneven(rng, given[name], 3)
        with settings.overridden("reference", False):
            fp8[name], fp8[f"{name}_descale"] = registry.find("quantize_sequences").function(
                **_operand_of(given, name), dtype=dtype
            )
    return given | fp8


def _paged(rng: random.Random, given: dict[str, Any], batch: int) -> dict[str, Any]:
    generator, device = torch.Generator().manual_seed(rng.getrandbits(32)), given["q"].device
    page_size, per_sequence = rng.choice([16, 64]), 2 if device.type == "cpu" else 20
    table = torch.randperm(batch * per_sequence, generator=generator).view(batch, -1)
    lengths = torch.randint(page_size * per_sequence + 1, (batch,), generator=generator)
    unused = (torch.arange(page_size * per_sequence) >= lengths[:, None]).view(-1, page_size)
    paged = {"page_table": table.to(device), "seqlens_k": lengths.to(device), "cu_seqlens_k": None}
    for name in "kv":
        values = torch.randn((*unused.shape, *given[name].shape[1:]), generator=generator)
        values[unused] = math.nan
        paged[name] = values[table.flatten().argsort()].to(given[name])
    return given | paged


def _in_fp8(rng: random.Random, given: dict[str, Any], batch: int) -> dict[str, Any]:
    generator, device = torch.Generator().manual_seed(rng.getrandbits(32)), given["q"].device
    fp8, dtype = _outputs_of_fp8(rng, given), rng.choice(FP8_DTYPES)
    for name in "qkv":
        shape = rng.choice([(), (batch, given["k"].shape[-2])])
        fp8[name] = given[name].to(dtype)
        fp8[f"{name}_descale"] = (0.5 + torch.rand(shape, generator=generator)).to(device)
    return given | fp8


def _outputs_of_fp8(rng: random.Random, given: dict[str, Any]) -> dict[str, Any]:
    out_dtype = rng.choice([given["q"].dtype, *FP8_DTYPES])
    options = {"out_dtype": out_dtype, "return_amax": True}
    if out_dtype in FP8_DTYPES:
        options["out_scale"] = torch.tensor(rng.uniform(1, 200), device=given["q"].device)
    if "out" in given:
        options["out"] = given["out"].to(out_dtype)
    return options


def of_backward(forward: str, given: dict[str, Any], rng: random.Random) -> dict[str, Any]:
    """Adds the results of the call `given`, and random gradients for them."""
    given = {name: value for name, value in given.items() if name not in ("out", "return_lse")}
    with settings.overridden("reference", False):
        out, lse = registry.find(forward).function(**given, return_lse=True)
    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    dout, dlse = (torch.randn(x.shape, generator=generator).to(x) for x in (out, lse))
    given |= {"dout": dout, "out": out, "lse": lse, "deterministic": rng.random() < 0.5}
    return given | {"dlse": dlse} if rng.random() < 0.3 else given


def _lengths(rng: random.Random, device: torch.device) -> tuple[list[int], list[int]]:
    # On a CPU, Triton's interpreter has to get through them.
    longest, most = (100, 3) if device.type == "cpu" else (1500, 9)

    def draw() -> int:
        return rng.choice([rng.randint(0, 2), rng.randint(3, 70), *[rng.randint(3, longest)] * 2])

    queries = [rng.randint(3, longest)] + [draw() for _ in range(rng.randrange(most))]
    return queries, queries if rng.random() < 0.5 else [draw() for _ in queries]


def _operands_and_options(
    rng: random.Random, device: torch.device, live_q: Tensor, live_k: Tensor
) -> dict[str, Any]:
    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    dtype = rng.choice([torch.bfloat16, torch.float16])
    (head_dim, head_dim_v), (heads_q, heads_kv) = rng.choice(_HEAD_DIMS), rng.choice(_HEADS)

    def operand(live: Tensor, heads: int, size: int) -> Tensor:
        values = torch.randn((*live.shape, heads + rng.randint(0, 1), size), generator=generator)
        values[~live] = math.nan
        return values.to(device, dtype)[..., :heads, :]

    given: dict[str, Any] = {
        "q": operand(live_q, heads_q, head_dim),
        "k": operand(live_k, heads_kv, head_dim),
        "v": operand(live_k, heads_kv, head_dim_v),
        "causal": rng.random() < 0.5,
        "align": rng.choice(["bottom_right", "top_left"]),
        "return_lse": True,
        "lse_layout": rng.choice(["head_major", "token_major"]),
    }
    if rng.random() < 0.35:
        given["window"] = tuple(rng.choice([None, 0, rng.randint(1, 200)]) for _ in range(2))
    if rng.random() < 0.2:
        given["softcap"] = rng.choice([2.0, 30.0])
    if rng.random() < 0.3:
        given["sinks"] = (3 * torch.randn(heads_q, generator=generator)).to(device)
    if rng.random() < 0.25:
        given["out"] = torch.full(
            (*live_q.shape, heads_q, head_dim_v), 7, dtype=dtype, device=device
        )
    return given
