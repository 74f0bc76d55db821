"""Latent attention's persistent kernel, and the one that merges its splits.

A tensor arrives in a tuple with its strides, and every integer in a tuple has been through
`disguised`. A cache's strides are those of a page, a token and a feature.
"""

import triton
import triton.language as tl

from dualpath.specs import latent_attention as spec
from dualpath.triton_kernels.attention import softmax
from dualpath.triton_kernels.attention.latent_attention import schedule as line
from dualpath.triton_kernels.attention.latent_attention.schedule import Schedule, Work
from dualpath.triton_kernels.common.integers import revealed

_PARTIAL_WORDS, _LSE_WORD = tl.constexpr(spec.PARTIAL_WORDS), tl.constexpr(spec.LATENT_SIZE)
_NO_KEYS = tl.constexpr(float("-inf"))
_SPLITS_AT_ONCE = tl.constexpr(8)
_ZEROED_HEADS = tl.constexpr(8)


@triton.jit
def _tile(
    tensor: tl.tuple,
    outer: tl.tensor,
    inner: tl.tensor,
    live: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    UNIT: tl.constexpr,
) -> tl.tuple:
    """The pointers and the mask of these rows' features."""
    pointer, outer_stride, inner_stride, feature_stride = tensor
    starts = pointer + (outer * revealed(outer_stride) + inner * revealed(inner_stride)) * UNIT
    features = tl.arange(0, WIDTH)
    offsets = features * revealed(feature_stride) if UNIT == 1 else features
    return starts[:, None] + offsets[None, :], live[:, None] & (features < SIZE)[None, :]


@triton.jit
def _load_both(
    latent: tl.tuple,
    rope: tl.tuple,
    outer: tl.tensor,
    inner: tl.tensor,
    live: tl.tensor,
    SHAPE: tl.constexpr,
) -> tl.tuple:
    wide, of_wide = _tile(latent, outer, inner, live, SHAPE.size, SHAPE.width, SHAPE.unit)
    narrow, of_narrow = _tile(
        rope, outer, inner, live, SHAPE.rope_size, SHAPE.rope_width, SHAPE.unit
    )
    return tl.load(wide, of_wide, 0.0), tl.load(narrow, of_narrow, 0.0)


@triton.jit
def _store_rows(
    out: tl.tuple,
    lse: tl.tuple,
    token: tl.tensor,
    head: tl.tensor,
    live: tl.tensor,
    results: tl.tuple,
    of_out: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    """`live` masks the rows of the LSE, and `of_out` those of the output."""
    pointers, mask = _tile(out, token, head, of_out, SHAPE.size, SHAPE.width, SHAPE.unit)
    tl.store(pointers, results[0].to(out[0].dtype.element_ty), mask)
    if lse is not None:
        tl.store(lse[0] + token * revealed(lse[1]) + head * revealed(lse[2]), results[1], live)


@triton.jit
def _attend(
    work: Work,
    token: tl.tensor,
    queries: tl.tuple,
    cache: tl.tuple,
    table: tl.tuple,
    scale_log2: tl.tensor,
    SHAPE: tl.constexpr,
) -> tl.tuple:
    """Returns the rows' normalised output, and their LSE."""
    state = softmax.begin(scale_log2, SHAPE.rows, SHAPE.width)
    ends = tl.minimum(work.diagonal + token + 1, work.end_key)
    for first in range(work.first_key, work.end_key, SHAPE.keys):
        key = first + tl.arange(0, SHAPE.keys)
        live = key < work.end_key
        page, row = tl.zeros_like(key), work.k_start + key
        if table is not None:
            pages, page_size = revealed(table[3]), revealed(table[4]).to(tl.int32)
            column = key // page_size
            entry = table[0] + work.sequence * revealed(table[1]) + column * revealed(table[2])
            page = tl.minimum(tl.maximum(tl.load(entry, live, 0), 0), pages - 1).to(tl.int32)
            row = key - column * page_size
        latent, k_rope = _load_both(cache[0], cache[1], page, row, live, SHAPE)
        scores = tl.dot(queries[1], k_rope.T, tl.dot(queries[0], latent.T))
        scores = tl.where(key[None, :] < ends[:, None], scores, _NO_KEYS)
        p, state = softmax.update(state, scores, scale_log2)
        state = softmax.accumulate(state, p, latent)
    acc, row_max, row_sum = softmax.end(state, scale_log2)
    factor, lse = softmax.finish(row_max, row_sum, tl.full([SHAPE.rows], _NO_KEYS, tl.float32))
    return acc * factor[:, None], lse


@triton.jit(do_not_specialize=[*line.COMMON, "slot_rows", "causal"])
def latent_attention(
    workspace: tl.tensor,
    batch: tl.int32,
    heads: tl.int32,
    teams: tl.int32,
    team_size: tl.int32,
    partials: tl.tensor,
    slot_rows: tl.int32,
    out: tl.tuple,
    lse: tl.tuple,
    q_latent: tl.tuple,
    q_rope: tl.tuple,
    latent: tl.tuple,
    k_rope: tl.tuple,
    table: tl.tuple,
    scale: tl.float32,
    causal: tl.int32,
    SHAPE: tl.constexpr,
) -> None:
    schedule, block = Schedule(workspace, batch, heads, teams, team_size), tl.program_id(0)
    quota = tl.load(workspace + line.QUOTA)
    start = (block // team_size).to(tl.int64) * quota
    end = tl.minimum(start + quota, tl.load(line.ends_of(schedule) + batch - 1))
    left = tl.maximum(end - start, 0).to(tl.int32)
    record = line.merge_record(schedule, block)
    tl.store(record + line.ROW_COUNT, 0)
    while left > 0:
        work, left = line.work_at(schedule, end - left, left, causal, SHAPE.rows)
        if work.rows > 0:
            row = tl.arange(0, SHAPE.rows)
            token, head = (work.first_row + row) // heads, (work.first_row + row) % heads
            live = row < work.rows
            queries = _load_both(q_latent, q_rope, token, head, live, SHAPE)
            cache, scale_log2 = (latent, k_rope), scale * softmax.LOG2_E
            results = _attend(work, token, queries, cache, table, scale_log2, SHAPE)
            if work.slot == line.WHOLE:
                _store_rows(out, lse, token, head, live, results, live, SHAPE)
            else:
                starts = partials + (work.slot * slot_rows + row) * _PARTIAL_WORDS
                features = tl.arange(0, SHAPE.width)
                tl.store(starts[:, None] + features[None, :], results[0], live[:, None])
                tl.store(starts + _LSE_WORD, results[1], live)
            if work.splits > 0:
                tl.store(record + line.FIRST_ROW, work.first_row)
                tl.store(record + line.ROW_COUNT, work.rows)
                tl.store(record + line.SPLITS, work.splits)


@triton.jit
def _merged(
    firsts: tl.tensor, live: tl.tensor, splits: tl.tensor, strides: tl.tuple, SHAPE: tl.constexpr
) -> tl.tuple:
    """`firsts` points to the rows in their owner's first slot. Its second has the first split."""
    slot_stride, split_stride = strides
    acc, largest, total = softmax.empty_state(SHAPE.merged_rows, SHAPE.width)
    for first in range(0, splits, _SPLITS_AT_ONCE):
        split = first + tl.arange(0, _SPLITS_AT_ONCE)
        offsets = split * split_stride + tl.where(split == 0, slot_stride, 0)
        starts, mask = offsets[:, None] + firsts[None, :], (split < splits)[:, None] & live[None, :]
        lses = tl.load(starts + _LSE_WORD, mask, _NO_KEYS)
        features = tl.arange(0, SHAPE.width)[None, None, :]
        outs = tl.load(starts[:, :, None] + features, mask[:, :, None], 0.0)
        before, largest = largest, tl.maximum(largest, tl.max(lses, 0))
        shift = tl.where(largest == _NO_KEYS, 0.0, largest)
        kept, weights = tl.exp(before - shift), tl.exp(lses - shift[None, :])
        acc = acc * kept[:, None] + tl.sum(outs * weights[:, :, None], 0)
        total = total * kept + tl.sum(weights, 0)
    return acc * tl.where(total == 0, 0.0, 1 / total)[:, None], largest + tl.log(total)


@triton.jit
def _is_padding(schedule: Schedule, token: tl.tensor) -> tl.tensor:
    sequence, step = tl.zeros([], tl.int32), schedule.batch
    while step > 1:
        step = (step + 1) >> 1
        probe = tl.minimum(sequence + step, schedule.batch - 1)
        start = tl.load(line.span_of(schedule, probe) + line.Q_START)
        sequence = tl.where(start <= token, probe, sequence)
    span = line.span_of(schedule, sequence)
    index = token - tl.load(span + line.Q_START)
    return (index < 0) | (index >= tl.load(span + line.Q_LENGTH))


@triton.jit(do_not_specialize=[*line.COMMON, "slot_rows", "tokens", "clear_out"])
def latent_merge(
    workspace: tl.tensor,
    batch: tl.int32,
    heads: tl.int32,
    teams: tl.int32,
    team_size: tl.int32,
    partials: tl.tensor,
    slot_rows: tl.int32,
    out: tl.tuple,
    lse: tl.tuple,
    tokens: tl.int32,
    clear_out: tl.int32,
    SHAPE: tl.constexpr,
) -> None:
    """A program takes some rows of one block's merge record, and some tokens of no sequence."""
    schedule, program = Schedule(workspace, batch, heads, teams, team_size), tl.program_id(0)
    owner, first = program % (teams * team_size), program // (teams * team_size) * SHAPE.merged_rows
    record = line.merge_record(schedule, owner)
    rows = tl.load(record + line.ROW_COUNT)
    if first < rows:
        row, slot_stride = first + tl.arange(0, SHAPE.merged_rows), slot_rows * _PARTIAL_WORDS
        firsts = partials + 2 * owner * slot_stride + row * _PARTIAL_WORDS
        strides = slot_stride, 2 * team_size * slot_stride
        live = row < rows
        results = _merged(firsts, live, tl.load(record + line.SPLITS), strides, SHAPE)
        in_q = tl.load(record + line.FIRST_ROW) + row
        _store_rows(out, lse, in_q // heads, in_q % heads, live, results, live, SHAPE)
    if tl.load(workspace + line.HAS_PADDING) != 0:
        zeros, no_keys, _ = softmax.empty_state(_ZEROED_HEADS, SHAPE.width)
        for token in range(program, tokens, tl.num_programs(0)):
            if _is_padding(schedule, token):
                for first_head in range(0, heads, _ZEROED_HEADS):
                    head = first_head + tl.arange(0, _ZEROED_HEADS)
                    same = tl.zeros_like(head) + token
                    blank, cleared = (zeros, no_keys), head < heads * clear_out
                    _store_rows(out, lse, same, head, head < heads, blank, cleared, SHAPE)
