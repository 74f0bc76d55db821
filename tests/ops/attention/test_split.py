"""Long keys are split among blocks, on the device."""

import gc
import random

import pytest
import torch

import dualpath
from dualpath import dispatch
from dualpath.integrations import flash_attn
from dualpath.runtime import architectures, registry
from dualpath.specs import attention_metadata as layout
from tests.support import ALLOCATORS, DEVICE, HAS_GPU, Batch, assert_same, ints
from tests.support.serving import (
    FLAVOURS,
    KINDS,
    MXFP8,
    PAGED,
    PLAIN,
    check_earlier_queries_change_nothing,
    flavours,
)

pytestmark = pytest.mark.usefixtures("general_kernels")


@pytest.fixture
def splits(monkeypatch, allocations):
    """`splits(batch)` reads each sequence's number of KV splits from the last call's workspace."""
    workspaces = []

    def recording(allocate):
        def recorded(*args, **kwargs):
            tensor = allocate(*args, **kwargs)
            workspaces.extend([tensor] * (tensor.dtype == torch.int32))
            return tensor

        return recorded

    def read(batch):
        spans = workspaces[-1][layout.SPANS : layout.order_offset(batch)]
        return spans.view(batch, -1)[:, layout.SPLITS].tolist()

    for owner, name in ALLOCATORS:
        monkeypatch.setattr(owner, name, recording(getattr(owner, name)))
    return read


@pytest.fixture
def shrink(monkeypatch):
    """What to divide lengths by. In the interpreter, splits are that much shorter."""
    if HAS_GPU:
        return 1
    for name in ("SHORTEST_SPLIT", "SHORTEST_DETERMINISTIC_SPLIT"):
        monkeypatch.setattr(layout, name, getattr(layout, name) // 32)
    monkeypatch.setattr(architectures, "of", lambda _: architectures.named("cpu", 4))
    return 32


@flavours(FLAVOURS)
@pytest.mark.parametrize("deterministic", [False, True])
def test_decodes_beside_a_prefill(kernel_path, flavour, deterministic, splits):
    case = flavour.case([1, 300, 4, 1, 2, 0], [9001, 1500, 5000, 70, 0, 3000])
    result = case.check(kernel_path, deterministic, causal=True)
    assert [count > 1 for count in splits(6)] == [True, False, True, False, False, False]
    for _ in range(3):
        assert_same(case.run(deterministic=deterministic, causal=True), result)


@flavours([PLAIN, *KINDS])
def test_decodes_of_a_group_that_is_no_power_of_two(kernel_path, flavour, splits):
    case = flavour.case([1, 300, 2, 9, 20], [9001, 1500, 5000, 3000, 700], heads=(14, 2))
    case.check(kernel_path, causal=True)
    assert [count > 1 for count in splits(5)[:3]] == [True, False, True]


@flavours([PLAIN, *KINDS], without_gpu=[MXFP8])
def test_only_keys_in_sight_are_shared_out(kernel_path, flavour, shrink, splits):
    case = flavour.case([3], [20_000 // shrink], heads=(4, 1))
    for options, count in (
        ({"window": (5200 // shrink, 1)}, 10),
        ({"window": (900 // shrink, 0)}, 1),
        ({"window": (None, 1100 // shrink), "align": "top_left"}, 2),
    ):
        case.check(kernel_path, **options)
        assert splits(1) == [count]


@pytest.mark.gpu
def test_one_long_decode_is_cut_into_the_most_splits(kernel_path, splits):
    PLAIN.case([1], [131_072], heads=(4, 1)).check(kernel_path)
    assert splits(1) == [layout.MOST_SPLITS]


@pytest.mark.gpu
def test_splits_with_far_apart_row_maxima(kernel_path):
    case = PLAIN.case([2], [6000])
    case.values.k[1000:1500] *= 40
    case.values.k[4000:] *= 0.01
    out, lse = case.run()
    exact = case.values.oracle(sinks=case.given["sinks"])
    torch.testing.assert_close(out.double(), exact[0], atol=2**-7, rtol=2**-7)
    torch.testing.assert_close(lse.double(), exact[1], atol=1e-3, rtol=1e-5)


def alone(case, index):
    """The call on one sequence of `case`, in the same buffers."""
    given = dict(case.given, rebase=False)
    for name, x in case.given.items():
        if name.startswith("cu_"):
            given[name] = x[index : index + 2]
        elif name.startswith(("seqlens", "page")) or (x.dtype == torch.float32 and x.ndim == 2):
            given[name] = x[index : index + 1]
        elif x.dtype == torch.uint8:
            lengths = case.given["seqlens_q" if name[0] == "q" else "seqlens_k"]
            given[name] = x.roll(-int(((lengths[:index] + 127) // 128).sum()), 1)
    return given


@flavours([PLAIN, *KINDS])
def test_a_deterministic_result_ignores_the_rest_of_the_batch(kernel_path, flavour):
    case = flavour.case([1, 200, 3, 1, *[1] * 20], [30_000, 2200, 9000, 900, *[5000] * 20])
    out, lse = case.check(kernel_path, True, causal=True)
    for index, (start, length) in enumerate(case.values.q_spans[:5]):
        own = dualpath.varlen_attention(
            **alone(case, index), causal=True, deterministic=True, return_lse=True
        )
        rows = slice(start, start + length)
        assert_same((own[0][rows], own[1][:, rows]), (out[rows], lse[:, rows]))


@pytest.mark.gpu
def test_in_fp8_that_holds_for_a_tile_with_unused_rows(kernel_path):
    check_earlier_queries_change_nothing(prefills=60)


@pytest.mark.gpu
def test_kvcache_with_fixed_splits_ignores_the_rest_of_the_batch(kernel_path):
    q, k, v = (torch.randn(40, n, 2, 64, device=DEVICE).bfloat16() for n in (1, 9000, 9000))
    together, own = (
        flash_attn.flash_attn_with_kvcache(q[:n], k[:n], v[:n], num_splits=1) for n in (40, 1)
    )
    assert_same(own, together[:1])


@flavours([PLAIN, PAGED], without_gpu=[PLAIN])
def test_a_deterministic_batch_reuses_its_slots(kernel_path, flavour, shrink, splits):
    rng, (sequences, heads) = random.Random(0), (100, (8, 2)) if HAS_GPU else (24, (1, 1))
    keys = [rng.randrange(4100, 12_000) // shrink for _ in range(sequences)]
    case = flavour.case([1] * sequences, keys, heads)
    result = case.check(kernel_path, True)
    most_blocks = 4 * architectures.of(DEVICE).multiprocessors
    assert sum(splits(sequences)) * heads[1] > layout.split_slots(most_blocks)
    for _ in range(10 * HAS_GPU):
        assert_same(case.run(deterministic=True), result)


@pytest.mark.parametrize(
    ("lengths", "rows", "expected"),
    [
        (lambda n: {"seqlens_q": n}, (2000, 2000), False),
        (lambda n: {"seqlens_q": n, "seqlens_k": n}, (2000, 2000), False),
        (lambda n: {"seqlens_q": n, "seqlens_k": n.clone()}, (2000, 2000), True),
        (lambda n: {"seqlens_q": n, "seqlens_k": n.clone()}, (2000, 1023), False),
        (lambda n: {"seqlens_q": n}, (1, 2000), True),  # the queries' length is clamped to 1
    ],
)
def test_which_calls_may_split(lengths, rows, expected):
    q, k = (torch.empty(count, 1, 8, dtype=torch.half, device=DEVICE) for count in rows)
    call = dispatch.prepare(registry.find("varlen_attention"), q, k, k, **lengths(ints([2000])))
    assert call.may_split == expected


@pytest.mark.gpu
def test_having_slots_changes_no_bit(kernel_path):
    batch = Batch.of([1, 16, 3000, 60], dims=(128, 128), heads=(8, 2))
    assert_same(batch.run(), batch.run({"cu_seqlens_q": batch.prefixes["cu_seqlens_q"]}))


@pytest.mark.gpu
@pytest.mark.parametrize("deterministic", [False, True])
def test_workspace_is_bounded_by_the_gpu(kernel_path, deterministic):
    def extra_bytes(sequences, room):
        case = PAGED.case([1] * sequences, [3000] * sequences)
        table = case.given["page_table"]
        case.given["page_table"] = torch.nn.functional.pad(table, (0, room // 64 - table.shape[1]))
        out = torch.empty_like(case.given["q"])
        gc.collect()  # Or garbage that is freed during the call would hide its workspace.
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        dualpath.varlen_attention(**case.given, out=out, deterministic=deterministic)
        return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before

    small = extra_bytes(1, 4096)
    assert small <= architectures.of(DEVICE).multiprocessors * 2**17
    assert extra_bytes(1, 2**24) == small
    assert extra_bytes(200, 2**20) - small <= 40 * 200
