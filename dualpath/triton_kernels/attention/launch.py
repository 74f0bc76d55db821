"""The launch of the Triton attention kernel, which takes any call. It imports Triton lazily."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dualpath.runtime.architectures import AMD, CPU, HOPPER, Architecture
from dualpath.runtime.tracing import inlined, maximum, minimum
from dualpath.specs import attention_metadata, dropout
from dualpath.specs.attention import (
    PLAIN,
    UNBOUNDED,
    AttentionCall,
    AttentionOutputs,
    dense_strides,
    lse_strides,
    page_divisor,
    range_strides,
    slope_strides,
    total_rows,
)
from dualpath.specs.sequence_scales import ATOM_BYTES, TILE
from dualpath.triton_kernels.attention import descriptors
from dualpath.triton_kernels.attention import tiles as tile_choice
from dualpath.triton_kernels.attention.tiles import Tiles
from dualpath.triton_kernels.common import runtime

_EXPONENT_BITS = {torch.float8_e4m3fn: 4, torch.float8_e5m2: 5}
_FEWEST_PAGE_ROWS = 16
_MOST_QUERIES_IN_A_DECODE = 8  # This is a mean over the sequences.
# A thread holds every eighth score of a row, so eight separate sums need no shuffle.
_WGMMA_LANE_PERIOD = 8
_BF16_HEADROOM, _FP16_HEADROOM = 64, 15  # BF16 leaves the other half of FP32's exponents to V.
_FP8_MMA_DEPTH, _LARGEST_FP8_HEAD_DIM = 32, 256


class Shape(NamedTuple):
    """Everything that is fixed at compile time."""

    rows: int
    columns: int
    head_dim: int
    head_dim_v: int
    width: int
    tail_width: int
    width_v: int
    stride_unit: int
    huge_strides: bool  # A tile of columns spans 2^31 elements or more.
    softcap: bool
    key_ranges: bool
    alibi: bool
    dropout: bool
    scale_first: bool  # The maximum of unscaled scores serves only if the scale is positive.
    by_tma: bool  # TMA loads the keys and values.
    one_loop: bool  # The forward kernel branches around the mask. See `mainloop.run`.
    q_in_registers: bool  # That holds for Q's front chunk.
    row_sum_terms: int
    headroom: int  # P may reach 2 to this power. With 0, every step rescales.
    page_rows: int  # This many adjacent keys share one look-up of their page, or 0 without pages.
    whole_pages: bool  # That is the page size too, so a look-up needs no division.
    exponent_bits: int  # FP8 keys and values have this many. It is 0 for 16-bit ones.
    fp8_cache: bool  # The queries have 16 bits all the same.
    descaled: bool  # FP8 inputs have FP32 descales.
    microscaled: bool  # FP8 inputs have MXFP8 scales.
    fp8_scores: bool  # Q and K are multiplied as they are, without decoding.
    out_exponent_bits: int
    fp8_conversion: bool


class Work(NamedTuple):
    """The metadata of one launch."""

    workspace: Tensor
    tiles: Tiles
    most_work_tiles: int


@inlined
def run(arch: Architecture, call: AttentionCall, outputs: AttentionOutputs) -> None:
    if outputs.amax is not None:
        outputs.amax.zero_()
    if outputs.out.numel() == 0:
        return
    call = call.with_query_lengths()
    tiles, size = tiles_of(arch, call), call.head_dims[1]
    if size <= tiles.values:
        _run(arch, call, outputs, tiles)
        return
    for first in range(0, size, tiles.values):
        features = slice(first, first + tiles.values)
        part = call._replace(v=call.v[..., features])
        if call.microscaled and call.v_descale is not None:
            part = part._replace(v_descale=call.v_descale[..., first // TILE * ATOM_BYTES :])
        _run(arch, part, outputs._replace(out=outputs.out[..., features]), tiles)


def tiles_of(arch: Architecture, call: AttentionCall) -> Tiles:
    by_tma = _suits_tma(arch, call)
    plain = arch.family is HOPPER and call.features == PLAIN and not call.cap
    if has_fp8_scores(arch, call):
        return tile_choice.choose_for_fp8_scores(*call.head_dims, by_tma, plain)
    if plain and call.k.itemsize == 2 and not _is_decode(call):
        return tile_choice.choose_plain(*call.head_dims, by_tma)
    return tile_choice.choose(arch.family, *call.head_dims)


def _is_decode(call: AttentionCall) -> bool:
    """Such a call waits for memory, so it gains by wide key tiles and loses by a lazy softmax.

    This looks at the whole batch, which `deterministic` rules out. It must not look at the keys'
    shapes, or pages would change the rounding. FP8 queries lose nothing.
    """
    if call.deterministic or call.fp8:
        return False
    return bool(total_rows(call.q) <= _MOST_QUERIES_IN_A_DECODE * call.batch)


def has_fp8_scores(arch: Architecture, call: AttentionCall) -> bool:
    """Decoding K takes it through shared memory once more, which costs more than FP8 saves."""
    if arch.family is not HOPPER or not call.fp8 or call.microscaled:
        return False
    width, tail_width, _ = tile_choice.feature_widths(*call.head_dims)
    return (tail_width or width) >= _FP8_MMA_DEPTH and max(call.head_dims) <= _LARGEST_FP8_HEAD_DIM


def _suits_tma(arch: Architecture, call: AttentionCall) -> bool:
    if arch.family is not HOPPER or call.page_table is not None or call.microscaled:
        return False
    width, tail_width, width_v = tile_choice.feature_widths(*call.head_dims)
    tiles = (call.k, width + tail_width), (call.v, width_v)
    return all(descriptors.can_describe(*each) for each in tiles)


def _run(arch: Architecture, call: AttentionCall, outputs: AttentionOutputs, tiles: Tiles) -> None:
    from dualpath.triton_kernels.attention.forward import attention_forward

    out, lse, amax = outputs
    slots = attention_metadata.split_slots(_blocks(arch, tiles)) if call.may_split else 0
    work = schedule_queries(arch, call, tiles, slots)
    stand_in = partials = work.workspace.view(torch.float32)
    if slots:
        width = tile_choice.feature_widths(*call.head_dims)[2]
        partials = stand_in.new_empty((slots * tiles.rows * (width + 2),))
    launch(
        arch,
        attention_forward,
        call,
        work,
        (call.q, call.k, call.v, out),
        stand_in if lse is None else lse,
        *lse_strides(lse, call.lse_token_major),
        sinks=call.sinks,
        sinks_stride=0 if call.sinks is None else call.sinks.stride(0),
        clear_out=int(call.out is None),
        write_lse=int(lse is not None),
        in_cache=rows_in_cache(call),
        partials=partials,
        slots=slots,
        amax=amax,
        by_tma=_suits_tma(arch, call),
        headroom=_headroom(call),
        **_serving_arguments(call),
    )


def _serving_arguments(call: AttentionCall) -> dict[str, Any]:
    table, arguments = call.page_table, dict[str, Any](out_scale=call.out_scale)
    if table is not None:
        arguments |= dict(table=table, table_row=table.stride(0), table_column=table.stride(1))
        arguments |= dict(last_page=call.k.shape[0] - 1, page_size=call.page_size)
        arguments["page_factor"], arguments["page_shift"] = page_divisor(call.page_size)
    for name in "qkv":
        descale = getattr(call, f"{name}_descale")
        if descale is not None:
            strides = () if descale.numel() == 1 else descale.stride()
            for axis, stride in zip(("row", "column", "byte"), (*strides, 0, 0, 0), strict=False):
                arguments[f"{name}_{axis}"] = stride
            arguments[f"{name}_descale"] = descale
    return arguments


def _feature_arguments(call: AttentionCall) -> dict[str, Any]:
    arguments: dict[str, Any] = {}
    if call.key_ranges is not None:
        entry, token, end = range_strides(call.key_ranges)
        arguments |= dict(ranges_entry=entry, ranges_token=token, ranges_end=end)
        arguments["ranges"] = call.key_ranges
    if call.alibi_slopes is not None:
        sequence, head = slope_strides(call.alibi_slopes)
        arguments |= dict(slopes=call.alibi_slopes, slopes_sequence=sequence, slopes_head=head)
    if call.dropout:
        arguments |= dict(rng_state=call.rng_state, **dropout.rate(call.dropout)._asdict())
    return arguments


def rows_in_cache(call: AttentionCall) -> int:
    """How many rows of K and V, or of Q and dO, may be in use at once and stay in L2."""
    return attention_metadata.L2_BYTES_IN_USE // (2 * sum(call.head_dims))


def _blocks(arch: Architecture, tiles: Tiles) -> int:
    return arch.multiprocessors * tiles.resident


def schedule_queries(arch: Architecture, call: AttentionCall, tiles: Tiles, slots: int = 0) -> Work:
    kv_heads = call.k.shape[-2]
    return schedule(arch, call, tiles, kv_heads, call.group, slots)


def schedule(
    arch: Architecture, call: AttentionCall, tiles: Tiles, kv_heads: int, group: int, slots: int = 0
) -> Work:
    from dualpath.triton_kernels.attention.metadata import attention_setup

    batch = call.batch
    words = attention_metadata.workspace_words(batch) + 2 * slots
    workspace = call.q.new_empty((words,), dtype=torch.int32)
    lengths = (call.cu_seqlens_q, call.cu_seqlens_k, call.seqlens_q, call.seqlens_k)
    runtime.launch(
        arch,
        attention_setup,
        1,
        workspace,
        *lengths,
        *(0 if tensor is None else tensor.stride(0) for tensor in lengths),
        batch=batch,
        rows_q=call.q.shape[-3],
        rows_k=call.key_rows,
        rebase=int(call.rebase),
        bottom_right=int(call.bottom_right),
        left=call.left,
        right=call.right,
        group=group,
        kv_heads=kv_heads,
        tile_rows=tiles.rows,
        slots=slots,
        blocks=_blocks(arch, tiles),
        shortest_split=(
            attention_metadata.SHORTEST_DETERMINISTIC_SPLIT
            if call.deterministic
            else attention_metadata.SHORTEST_SPLIT
        ),
        deterministic=int(call.deterministic),
        DENSE=call.dense,
        PAGED=call.page_table is not None,
        MICROSCALED=call.microscaled,
        BLOCK=16 if arch.family is CPU else 512,  # The interpreter scans element by element.
        num_warps=16,
        enable_fp_fusion=False,
    )
    rows, heads = total_rows(call.q), kv_heads * group
    work_tiles = attention_metadata.max_work_tiles(rows, batch, heads, group, tiles.rows)
    return Work(workspace, tiles, work_tiles * (attention_metadata.MOST_SPLITS if slots else 1))


def _page_rows(call: AttentionCall, tiles: Tiles) -> int:
    if call.page_table is None:
        return 0
    rows = math.gcd(call.page_size, tiles.columns)
    aligned = call.left == UNBOUNDED and call.key_ranges is None  # Else tiles start at any key.
    return rows if aligned and rows >= _FEWEST_PAGE_ROWS else 1


def _stages(arch: Architecture, tiles: Tiles, page_rows: int) -> int:
    """Triton shares a loop's stages between the look-up of a page and the loads from it."""
    return 2 * tiles.stages - 1 if page_rows > 1 and arch.family is HOPPER else tiles.stages


def _headroom(call: AttentionCall) -> int:
    """ALiBi's logits rise all the way to the diagonal. Dropout is slower with a lazy softmax."""
    if call.alibi_slopes is not None or call.dropout or _is_decode(call):
        return 0
    return _BF16_HEADROOM if call.microscaled or call.q.dtype == torch.bfloat16 else _FP16_HEADROOM


def launch(
    arch: Architecture,
    kernel: Any,
    call: AttentionCall,
    work: Work,
    tensors: Sequence[Tensor],
    /,
    *args: Any,
    by_tma: bool = False,
    headroom: int = 0,
    **kwargs: Any,
) -> None:
    """Passes what the attention kernels have in common: `tensors` with strides, and the problem."""
    rows_q, (rows_k, kv_heads, _) = call.q.shape[-3], call.v.shape[-3:]
    head_dim, head_dim_v = call.head_dims
    operands = [(x.view(torch.uint8) if x.itemsize == 1 else x, dense_strides(x)) for x in tensors]
    if fp8_scores := has_fp8_scores(arch, call):
        operands[1] = call.k, operands[1][1]
    tiles, unit = work.tiles, 16 // call.k.itemsize
    if any(stride % unit for _, strides in operands for stride in strides[:3]):
        unit = 1
    exponent_bits, microscaled = _EXPONENT_BITS.get(call.k.dtype, 0), call.microscaled
    page_rows = _page_rows(call, tiles)
    descaled = exponent_bits > 0 and not microscaled
    like_hopper = arch.family in (HOPPER, CPU)
    start = functools.partial(descriptors.launch, call.k, call.v) if by_tma else runtime.launch
    start(
        arch,
        kernel,
        maximum(1, minimum(work.most_work_tiles, _blocks(arch, tiles))),
        work.workspace,
        *(
            argument
            for tensor, (entry, token, head, feature) in operands
            for argument in (tensor, entry // unit, token // unit, head // unit, feature)
        ),
        *args,
        **kwargs,
        batch=call.batch,
        dense=int(call.dense),
        rows_q=rows_q,
        rows_k=rows_k,
        kv_heads=kv_heads,
        group=call.group,
        bottom_right=int(call.bottom_right),
        left=call.left,
        right=call.right,
        scale=call.softmax_scale,
        softcap=call.cap,
        **_feature_arguments(call),
        SHAPE=Shape(
            tiles.rows,
            tiles.columns,
            head_dim,
            head_dim_v,
            *tile_choice.feature_widths(head_dim, head_dim_v, tiles.q_in_registers),
            stride_unit=unit,
            huge_strides=any(strides[1] * tiles.columns >= 1 << 31 for _, strides in operands),
            softcap=call.cap > 0,
            **call.features._asdict(),
            # A descale may have any sign. FP8 queries take it over, and 16-bit ones don't.
            scale_first=call.fp8_cache if descaled else call.softmax_scale < 1e-30,
            by_tma=by_tma,
            one_loop=like_hopper and not page_rows,
            q_in_registers=tiles.q_in_registers > 0,
            row_sum_terms=_WGMMA_LANE_PERIOD if like_hopper else 1,
            headroom=headroom,
            page_rows=page_rows,
            whole_pages=1 < page_rows == call.page_size < tiles.columns,
            exponent_bits=exponent_bits,
            fp8_cache=call.fp8_cache,
            descaled=descaled,
            microscaled=microscaled,
            fp8_scores=fp8_scores,
            out_exponent_bits=_EXPONENT_BITS.get(tensors[-1].dtype, 0),
            fp8_conversion=arch.converts_fp8,
        ),
        num_warps=tiles.warps,
        num_stages=_stages(arch, tiles, page_rows),
        enable_fp_fusion=True,
        **({} if arch.family is AMD else {"maxnreg": tiles.registers}),
    )
