"""Launches attention's two backward kernels, which take any call. It imports Triton lazily."""

import torch

from dualpath.runtime.architectures import Architecture
from dualpath.runtime.tracing import inlined
from dualpath.specs import attention_backward as spec
from dualpath.specs.attention import AttentionCall, lse_strides
from dualpath.specs.attention_backward import BackwardCall, Gradients
from dualpath.triton_kernels.attention import tiles as tile_choice
from dualpath.triton_kernels.attention.launch import (
    launch,
    rows_in_cache,
    schedule,
    schedule_queries,
)


@inlined
def run(arch: Architecture, call: BackwardCall, gradients: Gradients) -> None:
    from dualpath.triton_kernels.attention.backward_keys import attention_backward_keys
    from dualpath.triton_kernels.attention.backward_queries import attention_backward_queries

    forward = call.forward
    if spec.is_empty(forward):
        spec.write_empty(call, gradients)
        return
    q, k, v = forward.q, forward.k, forward.v
    query_tiles, key_tiles = tile_choice.choose_backward(arch.family, *forward.head_dims)
    lse_in_base_2, delta = spec.new_delta(call), spec.new_delta(call)
    hulls = None
    if forward.key_ranges is not None:
        hulls = q.new_empty((spec.hull_words(forward, key_tiles.rows),), dtype=torch.int32).zero_()
    dlse = call.lse if call.dlse is None else call.dlse  # Triton needs a tensor of the same type.
    launch(
        arch,
        attention_backward_queries,
        forward,
        schedule_queries(arch, forward, query_tiles),
        (q, k, v, call.dout, call.out),
        *(call.lse, *lse_strides(call.lse, forward.lse_token_major)),
        *(dlse, *lse_strides(dlse, forward.lse_token_major)),
        *(gradients.dq, lse_in_base_2, delta),
        has_dlse=int(call.dlse is not None),
        in_cache=rows_in_cache(forward),
        hulls=hulls,
        TILE_KEYS=None if hulls is None else key_tiles.rows,
    )

    kv_heads = k.shape[-2]
    parts = spec.query_parts(forward, key_tiles.rows, arch.multiprocessors * key_tiles.resident)
    partials = spec.partial_gradients(gradients, parts)
    launch(
        arch,
        attention_backward_keys,
        forward,
        schedule(arch, _with_sides_swapped(forward), key_tiles, kv_heads * parts, 1),
        (q, k, v, call.dout),
        *(*partials, lse_in_base_2, delta),
        parts=parts,
        hulls=hulls,
        in_cache=rows_in_cache(forward) * parts * kv_heads // q.shape[-2],
    )
    if parts > 1:
        spec.add_parts(partials, gradients, parts)
    if gradients.dsinks is not None:
        spec.write_sink_gradient(call, delta, gradients.dsinks)


def _with_sides_swapped(call: AttentionCall) -> AttentionCall:
    return call._replace(
        q=call.k,
        k=call.q,
        cu_seqlens_q=call.cu_seqlens_k,
        cu_seqlens_k=call.cu_seqlens_q,
        seqlens_q=call.seqlens_k,
        seqlens_k=call.seqlens_q,
    )
