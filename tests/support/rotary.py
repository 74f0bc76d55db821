"""Rotations and appends, and an oracle for them that goes token by token in complex FP64."""

import itertools

import torch

import dualpath
from tests.support import DEVICE, assert_same, ints

BF16, E4M3 = torch.bfloat16, torch.float8_e4m3fn


def normal(*shape, dtype=BF16):
    return torch.randn(shape, device=DEVICE).to(dtype)


def tables(rows, width, dtype=torch.float32):
    angles = torch.rand(rows, width // 2, device=DEVICE) * 7
    return {"cos": angles.cos().to(dtype), "sin": angles.sin().to(dtype)}


def turned(token, position, cos=None, sin=None, interleaved=False):
    """One token's heads, in FP64."""
    token = token.double()
    if cos is None or not 0 <= position < len(cos):
        return token
    pairs = cos.shape[1]
    real = slice(0, 2 * pairs, 2) if interleaved else slice(pairs)
    imaginary = slice(1, 2 * pairs, 2) if interleaved else slice(pairs, 2 * pairs)
    factor = torch.complex(cos[position].double(), sin[position].double())
    product = torch.complex(token[:, real], token[:, imaginary]) * factor
    token = token.clone()
    token[:, real], token[:, imaginary] = product.real, product.imag
    return token


def rotated(x, positions, **rotation):
    positions = positions.expand(x.shape[:-2]).flatten().tolist()
    tokens = zip(x.flatten(0, -3), positions, strict=True)
    return torch.stack([turned(*each, **rotation) for each in tokens]).view(x.shape)


def assert_rounded(ours, truth):
    """FP32 arithmetic adds little to the one rounding."""
    half_step = torch.finfo(ours.dtype).eps / 2
    torch.testing.assert_close(ours.double(), truth, rtol=half_step * 1.001, atol=1e-6)


def check_rotary(dtype, table_dtype, size, width, interleaved):
    """`x` is a slice of a fused projection, and two tokens have no row in the tables."""
    fused = normal(2, 5, 7, size, dtype=dtype)
    x, before = fused[:, :, 1:6], fused.clone()
    rotation = tables(30, width, table_dtype) | {"interleaved": interleaved}
    positions = ints([[0, 29, 7, -1, 3], [30, 2, 2, 11, 5]])
    out = dualpath.rotary(x, positions=positions, **rotation)
    assert_rounded(out, rotated(x, positions, **rotation))
    assert dualpath.rotary(x, positions=positions, **rotation, out=x) is x
    before[:, :, 1:6] = out
    assert_same(fused, before)


def caches(pages, page_size, heads, size, v_size=None, dtype=BF16):
    """Both lie in one buffer, as in vLLM. A spare page on each side shows a stray write."""
    buffer = normal(pages + 2, heads, page_size, size + (v_size or size), dtype=dtype)
    k_cache, v_cache = buffer[1:-1].transpose(1, 2).split([size, v_size or size], -1)
    return buffer, {"k_cache": k_cache, "v_cache": v_cache}


def check_append(buffer, given, places, positions=None):
    """`places` has each token's (page, row), or None. Returns what `append_kv` does."""
    expected, is_fp8 = buffer.double(), buffer.itemsize == 1
    views = expected[1:-1].transpose(1, 2).split([given[x].shape[-1] for x in "kv"], -1)
    k = given["k"]
    if "cos" in given:
        rotation = {x: given[x] for x in ("cos", "sin", "interleaved") if x in given}
        k = dualpath.rotary(k, positions=ints(positions).view(k.shape[:-2]), **rotation)
    for name, new, view in zip("kv", (k, given["v"]), views, strict=True):
        if is_fp8:
            limit, descale = torch.finfo(buffer.dtype).max, given[f"{name}_descale"]
            descale = descale[:, None] if descale.ndim == 2 else descale
            new = (new.float() / descale[..., None]).clamp(-limit, limit).to(buffer.dtype)
        for token, place in zip(new.double().flatten(0, -3), places, strict=True):
            if place is not None:
                view[place] = token
    results = dualpath.append_kv(**given)
    assert_same(buffer.double(), expected)
    return results


def check_slots(cache_dtype=BF16, interleaved=False):
    buffer, given = caches(4, 3, 3, 72, 40, cache_dtype)
    slots, positions = [11, -1, 0, 12, 5, 2**32 + 1, -7, 7], [3, 0, 9, 1, 10, 4, 5, 2**32]
    rotation = tables(10, 32) | {"interleaved": interleaved}
    given |= rotation | {"k": normal(8, 3, 72), "v": normal(8, 3, 40), "q": normal(8, 9, 72)}
    given |= {"slots": ints(slots, torch.int64), "positions": ints(positions, torch.int64)}
    if cache_dtype != BF16:  # The first head saturates.
        descales = torch.tensor([1e-5, 0.03, 0.7], device=DEVICE)
        given |= {"k_descale": descales, "v_descale": descales[1]}
    places = [divmod(slot, 3) if 0 <= slot < 12 else None for slot in slots]
    q, seqlens = check_append(buffer, given, places, [min(x, 99) for x in positions])
    assert seqlens is None
    assert_rounded(q, rotated(given["q"], given["positions"], **rotation))


def check_packed(batch, advance_q=True):
    """Some sequences are empty, overflow, have a bad page or a negative length.

    The first and the last row of `k` and `q` are in no sequence.
    """
    added, asked = ([(b * step + 2) % 4 for b in range(batch)] for step in (1, 3))
    lengths = [(5 * b) % 9 - (b % 7 == 6) * 9 for b in range(batch)]
    table = torch.randperm(3 * batch).view(batch, 3)
    table[1::5, 1], table[3::5, 2] = -1, 3 * batch
    buffer, given = caches(3 * batch, 3, 1, 32)
    given |= {x: normal(sum(added) + 2, 1, 32) for x in "kv"} | tables(12, 32)
    given |= {"q": normal(sum(asked) + 2, 2, 32), "advance_q": advance_q}
    given |= {"seqlens": ints(lengths), "page_table": table.to(DEVICE)}
    for name, counts in (("cu_seqlens", added), ("cu_seqlens_q", asked)):
        given[name] = ints([*itertools.accumulate(counts, initial=1)])

    def rows(counts, step=1):
        pairs = [(b, i) for b, count in enumerate(counts) for i in range(count)]
        found = [(b, lengths[b] + step * i if lengths[b] >= 0 else -1) for b, i in pairs]
        return [(0, -1), *found, (0, -1)]

    def place(b, row):
        page = int(table[b, row // 3]) if 0 <= row < 9 else -1
        return (page, row % 3) if 0 <= page < 3 * batch else None

    places, positions = [place(*each) for each in rows(added)], [row for _, row in rows(added)]
    q, totals = check_append(buffer, given, places, positions)
    positions = ints([row for _, row in rows(asked, advance_q)])
    assert_rounded(q, rotated(given["q"], positions, cos=given["cos"], sin=given["sin"]))
    expected = [n + more if n >= 0 else 0 for n, more in zip(lengths, added, strict=True)]
    assert_same(totals, ints(expected))
