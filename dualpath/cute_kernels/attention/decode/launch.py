"""Which attention calls the decode kernel takes, and its launch. It imports the DSL lazily."""

import torch

from dualpath.cute_kernels.attention.common.launch import operand_objections
from dualpath.cute_kernels.attention.common.page_rows import GATHERED, page_rows_of
from dualpath.cute_kernels.attention.decode import config as configs
from dualpath.cute_kernels.attention.sm80.config import LARGEST_HEAD_DIM, MMA_ROWS
from dualpath.cute_kernels.jit import launcher
from dualpath.cute_kernels.jit.cache import Build
from dualpath.cute_kernels.jit.support import build_objections, nvidia_objections
from dualpath.cute_kernels.jit.target import target_of
from dualpath.runtime.architectures import Architecture
from dualpath.runtime.tracing import inlined, maximum
from dualpath.specs.attention import AttentionCall, AttentionOutputs, total_rows

MODULE = "dualpath.cute_kernels.attention.decode.kernel"

MOST_QUERIES = 8
# Shapes don't show which sequences have the queries beyond one each, and all could be one prompt.
_MOST_DRAFTS = 64
# With more KV heads in the batch, the general kernels' fixed cost is repaid. The second limit is
# for queries that outgrow a tile, since their keys are then read again.
_MOST_KV_HEADS, _MOST_KV_HEADS_READ_AGAIN = 256, 32


def call_objections(call: AttentionCall) -> list[str]:
    """It alone takes an FP8 cache, so there it takes any size."""
    if call.fp8:
        return ["it takes 16-bit queries"]
    if not (call.fp8_cache or _is_small_decode(call)):
        return [f"it is for small batches of decodes, of up to {MOST_QUERIES} queries a sequence"]
    if call.dropout:
        return ["it takes no dropout"]
    if call.deterministic:
        return ["its splits depend on the whole batch, which deterministic=True rules out"]
    return []


def _is_small_decode(call: AttentionCall) -> bool:
    if call.key_rows <= call.q.shape[-3]:
        return False
    rows, batch = total_rows(call.q), call.batch
    if rows > MOST_QUERIES * batch or (not call.dense and rows - batch > _MOST_DRAFTS):
        return False
    reads_again = rows * call.group > 2 * MMA_ROWS * batch
    if not reads_again and page_rows_of(call.page_size, MMA_ROWS, call.features) == GATHERED:
        return True  # The kernels that use TMA gather such pages at half the speed.
    limit = _MOST_KV_HEADS_READ_AGAIN if reads_again else _MOST_KV_HEADS
    return batch * call.k.shape[-2] <= limit


def mean_queries(call: AttentionCall) -> int:
    return maximum(total_rows(call.q) // maximum(call.batch, 1), 1)


def objections(arch: Architecture, call: AttentionCall) -> list[str]:
    if reasons := nvidia_objections(arch) or call_objections(call):
        return reasons
    head_dim = max(call.head_dims)
    if head_dim > LARGEST_HEAD_DIM:
        return [f"head size is {head_dim}; it takes up to {LARGEST_HEAD_DIM}"]
    reasons = operand_objections(call, widens_cache=True)
    return reasons or build_objections(lambda: build(arch, call))


def slower(call: AttentionCall) -> str | None:
    if total_rows(call.q) <= MOST_QUERIES * call.batch:
        return None
    return f"Triton has taller tiles, for more than {MOST_QUERIES} queries a sequence"


def build(arch: Architecture, call: AttentionCall) -> Build:
    many_rows = mean_queries(call) * call.group > MMA_ROWS
    config = configs.choose(
        *(call.q.dtype, call.k.dtype, *call.head_dims, call.group, call.cap > 0),
        *(call.page_table is not None, call.features, many_rows, arch.family.shared_bytes),
    )
    return Build(MODULE, config, target_of(arch))


@inlined
def run(arch: Architecture, call: AttentionCall, outputs: AttentionOutputs) -> None:
    from dualpath.cute_kernels.attention.common.arguments import arguments_of, serving_of
    from dualpath.cute_kernels.attention.decode.schedule import Grids

    if outputs.out.numel() == 0:
        return
    chosen, rows = build(arch, call), total_rows(call.q)
    config, resident = chosen.config, arch.multiprocessors * chosen.config.blocks_per_sm
    tokens, packs = config.tile_rows // config.wide_heads, call.q.shape[-2] // config.wide_heads
    work_tiles = maximum((rows + call.batch * (tokens - 1)) // tokens * packs, 1)
    most_splits = work_tiles + resident
    words = most_splits * config.tile_rows * config.row_words
    partials = call.q.new_empty(
        (words + call.batch * configs.SPAN_BYTES // 4,), dtype=torch.float32
    )
    expected_splits = resident // work_tiles
    grids = Grids(
        # Spare blocks would have to wait for a multiprocessor, only to find no work.
        blocks=resident if work_tiles <= resident else most_splits,
        split_lane_bits=0 if expected_splits <= 8 else 2 if expected_splits <= 32 else 4,
        spans=partials.data_ptr() + 4 * words,
    )
    arguments = arguments_of(call, outputs.out, outputs.lse, partials, resident)
    launcher.launch(chosen, call.device, arguments, serving_of(call, None, 0, 0), grids)
