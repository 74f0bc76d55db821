"""The latent attention kernels' run-time values, and the workspace that they share."""

from typing import Any, NamedTuple

from cutlass import Float32, Int32, Int64

from dualpath.cute_kernels.attention.common.arguments import Lengths, Operand, PageTable
from dualpath.cute_kernels.common import ptx
from dualpath.specs import latent_attention as spec

_RECORD_BYTES = 4 * spec.RECORD_WORDS


class Arguments(NamedTuple):
    """`specs.latent_attention` describes the schedule. A cache's batch stride is a page's."""

    q_latent: Operand
    q_rope: Operand
    latent: Operand
    k_rope: Operand
    out: Operand
    lse: Operand
    queries: Lengths
    keys: Lengths
    table: PageTable
    batch: Int32
    heads: Int32
    rebase: Int32
    causal: Int32
    clear_out: Int32  # Output rows that are in no sequence get zeros.
    scale: Float32
    teams: Int32
    team_size: Int32
    slot_rows: Int32
    workspace: Int64
    partials: Int64


def span_address(args: Arguments, sequence: Any) -> Int64:
    return args.workspace + Int64(1 + sequence) * _RECORD_BYTES


def merge_record_address(args: Arguments, block: Any) -> Int64:
    return span_address(args, args.batch + block)


def end_address(args: Arguments, sequence: Any) -> Int64:
    return merge_record_address(args, args.teams * args.team_size) + Int64(sequence) * 8


def partial_address(args: Arguments, slot: Int32, row: Int32) -> Int64:
    return args.partials + Int64(slot * args.slot_rows + row) * (4 * spec.PARTIAL_WORDS)


def load_record(address: Int64) -> list[Int32]:
    return ptx.load_cached(address, _RECORD_BYTES)


def store_record(condition: Any, address: Int64, *words: Any) -> None:
    padded = [*map(Int32, words), *[Int32(0)] * (spec.RECORD_WORDS - len(words))]
    ptx.store_if(condition, address, _RECORD_BYTES, padded)
