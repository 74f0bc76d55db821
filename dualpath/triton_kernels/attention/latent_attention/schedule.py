"""The setup kernel, and the walk along the line that `specs.latent_attention` describes."""

from typing import NamedTuple

import triton
import triton.language as tl

from dualpath.specs import latent_attention as spec
from dualpath.triton_kernels.attention.metadata import clamp_spans

WORDS = tl.constexpr(spec.RECORD_WORDS)
QUOTA, HAS_PADDING = tl.constexpr(spec.QUOTA), tl.constexpr(spec.HAS_PADDING)
Q_START, Q_LENGTH = tl.constexpr(spec.Q_START), tl.constexpr(spec.Q_LENGTH)
FIRST_ROW, ROW_COUNT = tl.constexpr(spec.FIRST_ROW), tl.constexpr(spec.ROWS)
SPLITS = tl.constexpr(spec.SPLITS)
WHOLE = tl.constexpr(-1)
COMMON = ["batch", "heads", "teams", "team_size"]

_LEAD_STEPS = tl.constexpr(spec.LEAD_STEPS)
_K_START, _K_LENGTH = tl.constexpr(spec.K_START), tl.constexpr(spec.K_LENGTH)
_STEP_KEYS, _LEAD = tl.constexpr(spec.STEP_KEYS), tl.constexpr(spec.LEAD)
_LEAST_QUOTA, _SLACK = tl.constexpr(spec.LEAST_QUOTA), tl.constexpr(spec.SLACK)
_PROBES = tl.constexpr(128)
_STRIDES = ["q_prefix_stride", "q_stride", "k_prefix_stride", "k_stride"]


class Schedule(NamedTuple):
    workspace: tl.tensor
    batch: tl.tensor
    heads: tl.tensor
    teams: tl.tensor
    team_size: tl.tensor


class Work(NamedTuple):
    """One row tile over a range of its sequence's keys."""

    sequence: tl.tensor
    first_row: tl.tensor  # It counts through all of Q.
    rows: tl.tensor
    k_start: tl.tensor
    first_key: tl.tensor
    end_key: tl.tensor
    diagonal: tl.tensor  # Q's token t sees the keys up to this plus t.
    slot: tl.tensor  # Where a partial result goes, or `WHOLE`.
    splits: tl.tensor  # How many the pass has, if this is the first of several. Else 0.


@triton.jit
def span_of(schedule: Schedule, sequence: tl.tensor) -> tl.tensor:
    return schedule.workspace + WORDS * (1 + tl.cast(sequence, tl.int64))


@triton.jit
def merge_record(schedule: Schedule, block: tl.tensor) -> tl.tensor:
    return span_of(schedule, schedule.batch + block)


@triton.jit
def ends_of(schedule: Schedule) -> tl.tensor:
    ends = merge_record(schedule, schedule.teams * schedule.team_size)
    return ends.to(tl.pointer_type(tl.int64))


@triton.jit
def _passes_and_steps(
    schedule: Schedule, queries: tl.tensor, keys: tl.tensor, ROWS: tl.constexpr
) -> tl.tuple:
    """A sequence without keys takes a step too, in which its output is written."""
    passes = tl.cdiv(queries * schedule.heads, schedule.team_size * ROWS)
    return passes.to(tl.int64), tl.maximum(tl.cdiv(keys, _STEP_KEYS), 1)


@triton.jit
def _stored_passes_and_steps(
    schedule: Schedule, sequence: tl.tensor, ROWS: tl.constexpr
) -> tl.tuple:
    span, live = span_of(schedule, sequence), sequence < schedule.batch
    queries, keys = tl.load(span + Q_LENGTH, live, 0), tl.load(span + _K_LENGTH, live, 0)
    return _passes_and_steps(schedule, queries, keys, ROWS)


@triton.jit
def _pass_length(steps: tl.tensor, quota: tl.tensor, lead: tl.tensor) -> tl.tensor:
    return tl.where(lead != 0, steps + lead, tl.cdiv(steps, quota) * quota)


@triton.jit
def _share(steps: tl.tensor, teams: tl.tensor, LEAST: tl.constexpr) -> tl.tensor:
    return tl.maximum(tl.minimum(tl.cdiv(steps, teams), 1 << 30), LEAST).to(tl.int32)


@triton.jit(do_not_specialize=[*COMMON, *_STRIDES, "tokens", "key_rows", "equal_queries", "rebase"])
def latent_setup(
    workspace: tl.tensor,
    batch: tl.int32,
    heads: tl.int32,
    teams: tl.int32,
    team_size: tl.int32,
    q_prefix: tl.tensor,
    q_lengths: tl.tensor,
    k_prefix: tl.tensor,
    k_lengths: tl.tensor,
    q_prefix_stride: tl.int64,
    q_stride: tl.int64,
    k_prefix_stride: tl.int64,
    k_stride: tl.int64,
    tokens: tl.int32,
    key_rows: tl.int32,
    equal_queries: tl.int32,
    rebase: tl.int32,
    PAGED: tl.constexpr,
    ROWS: tl.constexpr,
    SCANNED: tl.constexpr,
) -> None:
    schedule = Schedule(workspace, batch, heads, teams, team_size)
    zero = tl.zeros([], tl.int32)
    q_carry, k_carry, live_tokens = zero, zero, zero
    all_steps, all_passes = zero.to(tl.int64), zero.to(tl.int64)
    for base in range(0, batch, SCANNED):
        sequence = base + tl.arange(0, SCANNED)
        live = sequence < batch
        if q_prefix is None and q_lengths is None:
            q_start, queries = sequence * equal_queries, tl.where(live, equal_queries, 0)
        else:
            q_start, queries, q_end = clamp_spans(
                q_prefix, q_prefix_stride, q_lengths, q_stride, tokens, rebase, sequence, live,
                q_carry, False,
            )  # fmt: skip
            q_carry = tl.max(q_end)
        k_start, keys, k_end = clamp_spans(
            k_prefix, k_prefix_stride, k_lengths, k_stride, key_rows, rebase, sequence, live,
            k_carry, PAGED,
        )  # fmt: skip
        k_carry = tl.max(k_end)
        span = span_of(schedule, sequence)
        tl.store(span + Q_START, q_start, live)
        tl.store(span + Q_LENGTH, queries, live)
        tl.store(span + _K_START, 0 if PAGED else k_start, live)
        tl.store(span + _K_LENGTH, keys, live)
        passes, steps = _passes_and_steps(schedule, tl.where(live, queries, 0), keys, ROWS)
        all_steps += tl.sum(passes * steps)
        all_passes += tl.sum(passes)
        live_tokens += tl.sum(tl.where(live, queries, 0))
    tl.debug_barrier()

    least = _share(all_steps, teams, _LEAST_QUOTA)
    streamed = _share(all_steps + all_passes * _LEAD, teams, _LEAST_QUOTA + _LEAD)
    for_least, for_loose = zero.to(tl.int64), zero.to(tl.int64)
    for base in range(0, batch, SCANNED):
        passes, steps = _stored_passes_and_steps(schedule, base + tl.arange(0, SCANNED), ROWS)
        for_least += tl.sum(passes * tl.cdiv(steps, least))
        for_loose += tl.sum(passes * tl.cdiv(steps, streamed + _SLACK))
    fits = for_loose <= teams
    quota = tl.where(for_least <= teams, least, tl.where(fits, streamed + _SLACK, streamed))
    lead = tl.where(fits, 0, _LEAD)
    tl.store(workspace + QUOTA, quota)
    tl.store(workspace + _LEAD_STEPS, lead)
    tl.store(workspace + HAS_PADDING, (live_tokens < tokens).to(tl.int32))

    total = zero.to(tl.int64)
    for base in range(0, batch, SCANNED):
        sequence = base + tl.arange(0, SCANNED)
        passes, steps = _stored_passes_and_steps(schedule, sequence, ROWS)
        lengths = passes * _pass_length(steps, quota, lead)
        tl.store(ends_of(schedule) + sequence, total + tl.cumsum(lengths), sequence < batch)
        total += tl.sum(lengths)


@triton.jit
def work_at(
    schedule: Schedule, position: tl.tensor, left: tl.tensor, causal: tl.tensor, ROWS: tl.constexpr
) -> tl.tuple:
    """Returns the work, which may have no rows, and how many steps are left after its pass."""
    workspace, batch, heads, _, team_size = schedule
    block, sequence, step = tl.program_id(0), tl.zeros([], tl.int32), batch
    while step > 1:
        step = tl.cdiv(step, _PROBES)
        probes = tl.minimum(sequence + (tl.arange(0, _PROBES) + 1) * step, batch) - 1
        sequence += tl.sum((tl.load(ends_of(schedule) + probes) <= position).to(tl.int32)) * step
    quota, lead = tl.load(workspace + QUOTA), tl.load(workspace + _LEAD_STEPS)
    span = span_of(schedule, sequence)
    q_start, queries = tl.load(span + Q_START), tl.load(span + Q_LENGTH)
    keys = tl.load(span + _K_LENGTH)
    passes, steps = _passes_and_steps(schedule, queries, keys, ROWS)
    length = _pass_length(steps, quota, lead)
    along = position - tl.load(ends_of(schedule) + sequence) + passes * length
    index, offset = (along // length).to(tl.int32), (along % length).to(tl.int32)
    first, end = tl.maximum(offset - lead, 0), tl.minimum(offset + left - lead, steps)

    row = (index * team_size + block % team_size) * ROWS
    rows = tl.where(first < end, tl.minimum(queries * heads - row, ROWS), 0)
    seen = tl.where(causal != 0, keys - queries + (row + rows - 1) // heads + 1, keys)
    starts, ends = first == 0, end == steps
    work = Work(
        sequence,
        q_start * heads + row,
        rows,
        tl.load(span + _K_START),
        first * _STEP_KEYS,
        tl.minimum(end * _STEP_KEYS, seen),
        tl.where(causal != 0, keys - queries - q_start, keys),
        tl.where(starts & ends, WHOLE, 2 * block + starts.to(tl.int32)),
        tl.where(starts & (end < steps), 1 + tl.cdiv(steps - end, quota), 0),
    )
    return work, left - (length - offset)
