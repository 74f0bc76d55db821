"""Paged, FP8 and MXFP8 inputs, made without the package, and the bound for weights in FP8."""

import dataclasses
import math
from typing import NamedTuple

import pytest
import torch

import dualpath
from dualpath.runtime import architectures
from tests.support import DEVICE, Batch, assert_same, back_to_back, ints, prefix

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
UNSCALED = dict.fromkeys(("q_descale", "k_descale", "v_descale"), torch.ones((), device=DEVICE))


def paged(batch, page_size, room=None):
    """(k, v, arguments). Pages are shuffled; spare ones, tails and spare entries are poison."""
    lengths = [length for _, length in batch.k_spans]
    per_sequence = (room or max(lengths)) // page_size + 2
    table = torch.randperm(len(lengths) * per_sequence).view(len(lengths), -1).to(DEVICE)
    caches = []
    for x in batch.qkv[1:]:
        cache = torch.full((table.numel() * page_size, *x.shape[1:]), math.nan, device=DEVICE)
        for pages, (start, length) in zip(table, batch.k_spans, strict=True):
            rows = (pages[:, None] * page_size + torch.arange(page_size, device=DEVICE)).flatten()
            cache[rows[:length]] = x[start : start + length].float()
        caches.append(cache.unflatten(0, (-1, page_size)).to(x.dtype))
    spare = torch.arange(per_sequence, device=DEVICE) * page_size >= ints(lengths)[:, None]
    arguments = {"page_table": table.masked_fill(spare, -1).int(), "seqlens_k": ints(lengths)}
    return *caches, arguments | {"cu_seqlens_q": batch.prefixes["cu_seqlens_q"]}


def _operands(batch):
    return zip("qkv", batch.qkv, (batch.q_spans, batch.k_spans, batch.k_spans), strict=True)


def in_fp8(batch, dtype=E4M3, per_head=True):
    """(the batch in FP8, its descales, the values it stands for). Those are exact in BF16."""
    codes, values, descales, kv_heads = [], [], {}, batch.k.shape[1]
    for name, x, spans in _operands(batch):
        descale = 2.0 ** torch.randint(-2, 1, (len(spans), kv_heads) if per_head else (1, 1))
        descales[f"{name}_descale"] = descale = descale.to(DEVICE)
        codes.append(x.to(dtype))
        values.append(codes[-1].bfloat16())
        for factors, (start, length) in zip(
            descale.expand(len(spans), kv_heads), spans, strict=True
        ):
            by_head = factors.repeat_interleave(x.shape[1] // kv_heads)
            values[-1][start : start + length] *= by_head[:, None]
    spans = batch.q_spans, batch.k_spans
    return Batch(*codes, *spans), descales, Batch(*values, *spans)


def cast_to_fp8(batch):
    """It goes with `UNSCALED`."""
    return Batch(*(x.to(E4M3) for x in batch.qkv), batch.q_spans, batch.k_spans)


def scale_places(name, spans, size):
    """For each sequence: (its rows, and the tile and the byte that scale each of its elements)."""
    tile, d = 0, torch.arange(size, device=DEVICE)
    for start, length in spans:
        s = torch.arange(length, device=DEVICE)[:, None]
        r, c = (d % 128, s % 128 // 32) if name == "v" else (s % 128, d // 32 % 4)
        byte = 512 * (d // 128) + 16 * (r % 32) + 4 * (r // 32) + c
        yield slice(start, start + length), (tile + s // 128).expand_as(byte), byte
        tile += math.ceil(length / 128)


def blank_scales(x, batch, fill):
    rows, heads, size = x.shape
    shape = (heads, rows // 128 + batch, 512 * math.ceil(size / 128))
    return torch.full(shape, fill, dtype=torch.uint8, device=DEVICE)


def in_mxfp8(batch, dtype=E4M3):
    """As `in_fp8`. Every byte of the scales' padding is NaN."""
    codes, values, descales = [], [], {}
    for name, x, spans in _operands(batch):
        descales[f"{name}_descale"] = scales = blank_scales(x, len(spans), 255)
        drawn = torch.randint_like(scales, 125, 129)
        codes.append(x.to(dtype))
        values.append(codes[-1].bfloat16())
        for rows, tile, byte in scale_places(name, spans, x.shape[2]):
            scales[:, tile, byte] = found = drawn[:, tile, byte]
            values[-1][rows] *= (1 << (found.transpose(0, 1) - 125)) / 4
    spans = batch.q_spans, batch.k_spans
    return Batch(*codes, *spans), descales, Batch(*values, *spans)


def rounded_weights_bounds(values, fp8_weights=True, **options):
    """(exact out and LSE, the errors allowed a kernel that multiplies in FP8 on Hopper).

    Rounding to E4M3 moves each weight by up to 2^-4 of itself. That moves `sum(p * v)` by at most
    that share of `sum(p * |v|)`, and, the roundings being independent, by less than seven standard
    deviations: three times that share of `sqrt(sum(p^2 * v^2))`. Each of a logit's D products is
    cut to 13 bits of a partial sum, and those errors add up as a random walk.

    Without `fp8_weights` only the logits are computed so, and the weights are rounded to FP16.
    """

    def attend(q=values.q, k=values.k, v=values.v, **changes):
        out, lse = dataclasses.replace(values, q=q, k=k, v=v).oracle(**options | changes)
        return out, lse.T[..., None]

    size, (exact, lse) = values.q.shape[2], attend()
    scale = options.get("scale", size**-0.5)
    of_logits = "softcap", "sinks", "alibi_slopes"
    doubled = {x: 2 * options[x] for x in of_logits if options.get(x) is not None}
    squares, lse_of_squares = attend(v=values.v.double() ** 2, scale=2 * scale, **doubled)
    spread = (squares * (lse_of_squares - 2 * lse).exp().nan_to_num(0.0)).sqrt()
    bare = dict.fromkeys(of_logits)
    products = attend(values.q.abs(), values.k.abs(), **bare)[1] - attend(scale=0.0, **bare)[1]
    logit_error = products.nan_to_num(0.0) * size**0.5 * 2**-13 + 1e-5
    rounding, cut = (2**-4, 2**-7) if fp8_weights else (2**-11, 0)
    of_weights = torch.minimum(attend(v=values.v.abs())[0], 3 * spread) * (rounding + logit_error)
    # The sum over keys is cut to 13 bits too, the output is rounded, and tiny weights underflow.
    of_sum = exact.abs() * (logit_error + cut + 2**-8) + 2**-16
    return (exact, lse[..., 0].T), (of_weights + of_sum, logit_error[..., 0].T)


def verify_fp8(path, values, result, **options):
    """CuTe multiplies in FP8, as Hopper's Triton does for logits. The rest get BF16's bound."""
    is_hopper = architectures.of(DEVICE).family is architectures.HOPPER
    if path != "cute" and not (path == "triton" and is_hopper):
        values.verify(result, **options)
        return
    assert (result[0].dtype, result[1].dtype) == (values.q.dtype, torch.float32)
    bounds = rounded_weights_bounds(values, fp8_weights=path == "cute", **options)
    for ours, truth, allowed in zip(result, *bounds, strict=True):
        assert ours.shape == truth.shape
        assert (torch.where(ours == truth, 0, (ours - truth).abs()) / allowed).max() <= 1


def verify_mxfp8(path, values, result, **options):
    """Only Blackwell's CuTe kernel multiplies MXFP8 in FP8."""
    block_scaled = architectures.of(DEVICE).family is architectures.BLACKWELL
    verify_fp8(path if block_scaled else None, values, result, **options)


@dataclasses.dataclass
class Case:
    given: dict
    values: Batch  # The operands stand for these.
    per_tensor_fp8: bool
    microscaled: bool = False

    def run(self, **options):
        return dualpath.varlen_attention(**self.given, return_lse=True, **options)

    def verify(self, path, result, **options):
        options |= {"sinks": self.given["sinks"]}
        if self.per_tensor_fp8:
            verify_fp8(path, self.values, result, **options)
        elif self.microscaled:
            verify_mxfp8(path, self.values, result, **options)
        else:
            self.values.verify(result, **options)

    def check(self, path, deterministic=False, **options):
        result = self.run(deterministic=deterministic, **options)
        self.verify(path, result, **options)
        return result


class Flavour(NamedTuple):
    dtype: torch.dtype
    dims: tuple[int, int]
    microscaled: bool = False
    page_size: int = 0
    queries: torch.dtype | None = None  # If given, only the keys and values are FP8.

    def __str__(self):
        kind = "mx-" * self.microscaled + str(self.dtype).split(".")[1].removeprefix("float8_")
        kind = f"{str(self.queries).split('.')[1]}-over-{kind}" if self.queries else kind
        return f"{kind}-{self.dims[0]}" + f"-pages-of-{self.page_size}" * bool(self.page_size)

    def case(self, q_lengths, k_lengths, heads=(8, 2), room=None):
        """Each sequence lies in a slot with a tail of NaN. `room` gives all slots' two sizes.

        Every case has sinks and the same form of lengths, so a flavour compiles once.
        """
        given, spans, rows = {}, [], []
        for i, (side, lengths) in enumerate((("q", q_lengths), ("k", k_lengths))):
            slots = [room[i] if room else length + 5 for length in lengths]
            given |= {f"cu_seqlens_{side}": prefix(slots), f"seqlens_{side}": ints(lengths)}
            spans.append([(at, n) for (at, _), n in zip(back_to_back(slots), lengths, strict=True)])
            rows.append(sum(slots))
        fp8 = self.dtype.itemsize == 1
        values = batch = Batch.at(
            *spans, heads, self.dims, torch.bfloat16 if fp8 else self.dtype, rows
        )
        if fp8:
            batch, descales, values = (in_mxfp8 if self.microscaled else in_fp8)(batch, self.dtype)
            given |= descales
        given |= dict(zip("qkv", batch.qkv, strict=True))
        if self.queries:
            values = Batch(*(x.to(self.queries) for x in values.qkv), *spans)
            given |= {"q": values.q, "q_descale": None}
        given["sinks"] = torch.randn(heads[0], device=DEVICE)
        if self.page_size:
            given["k"], given["v"], pages = paged(batch, self.page_size, room and room[1])
            given["page_table"] = pages["page_table"]
            del given["cu_seqlens_k"]
        return Case(
            given, values, fp8 and not self.microscaled and not self.queries, self.microscaled
        )


PLAIN = Flavour(torch.bfloat16, (128, 128))
FP8 = Flavour(E4M3, (128, 128))
MXFP8 = Flavour(E4M3, (128, 128), microscaled=True)
WIDE = Flavour(torch.bfloat16, (512, 512))
PAGED = PLAIN._replace(page_size=64)
# One of each kind, for tests whose options need kernels of their own.
KINDS = [FP8, MXFP8, WIDE, PAGED]
_OTHER_SIZES = [(64, 64), (192, 128), (256, 256)]
FLAVOURS = [
    PLAIN,
    *KINDS,
    *(Flavour(E4M3, dims) for dims in _OTHER_SIZES),
    *(Flavour(E5M2, dims) for dims in (*_OTHER_SIZES, (128, 128))),
    *(Flavour(x, dims, True) for x, dims in zip((E4M3, E5M2, E4M3), _OTHER_SIZES, strict=True)),
    WIDE._replace(dtype=torch.float16, page_size=32),
    FP8._replace(page_size=16),
    *(PLAIN._replace(page_size=size) for size in (16, 128, 256)),
]


def flavours(chosen, without_gpu=()):
    """Parametrizes a test. The interpreter is slow, so only `without_gpu` run on a CPU."""
    marked = [
        pytest.param(x, id=str(x), marks=() if x in without_gpu else pytest.mark.gpu)
        for x in chosen
    ]
    return pytest.mark.parametrize("flavour", marked)


def check_earlier_queries_change_nothing(prefills):
    """Seven heads leave a row of a short sequence's tile unused, where a prefill's query was."""
    case = FP8.case([192] * prefills + [54] * prefills, [900] * prefills + [600] * prefills, (7, 1))
    first = case.values.q_spans[prefills][0]
    before = dualpath.varlen_attention(**case.given, deterministic=True)
    case.given["q"][:first] = (case.given["q"][:first].float() * -4).to(E4M3)
    assert_same(dualpath.varlen_attention(**case.given, deterministic=True)[first:], before[first:])


def check_fp8_counts_the_visible_keys(shifts):
    """With logits of 0 the LSE counts a row's keys, so one key beyond an edge shows.

    A sequence's edges lie its shift beyond multiples of 96 keys.
    """
    keys = [*(387 + shift for shift in shifts), 1700]
    batch = Batch.of([4] * len(shifts) + [200], keys, heads=(1, 1), dims=(128, 128))
    batch.q.zero_()
    batch.v.add_(1)
    fp8, ranges = cast_to_fp8(batch), ints([[0, 1700]] * len(batch.q))
    ranges[1 : 4 * len(shifts) : 8, 0] = 192 + ints(shifts[::2])
    ranges[5 : 4 * len(shifts) : 8, 1] = 288 + ints(shifts[1::2])
    for options in ({"causal": True}, {"window": (900, 5)}, {"key_ranges": ranges}):
        out, lse = fp8.run(**UNSCALED, **options, deterministic=True)
        exact, exact_lse = fp8.oracle(**options)
        assert torch.equal(lse.double().exp().round(), exact_lse.double().exp().round())
        torch.testing.assert_close(out.double(), exact.double(), rtol=2**-5, atol=2**-5)
