"""The launch of the Triton attention kernel, which takes any call. Imports Triton lazily."""

from typing import NamedTuple

import torch

from dualpath.architectures import AMD, CPU, Architecture
from dualpath.specs import attention_metadata
from dualpath.specs.attention import AttentionCall, AttentionOutputs, dense_strides, lse_strides
from dualpath.triton_kernels import runtime
from dualpath.triton_kernels.attention import tiles as tile_choice


class Shape(NamedTuple):
    """Everything that is fixed at compile time."""

    rows: int
    keys: int
    head_dim: int
    head_dim_v: int
    width: int
    tail_width: int
    width_v: int
    stride_unit: int
    huge_strides: bool  # a tile of K or V spans 2^31 elements
    softcap: bool
    scale_first: bool  # the maximum of unscaled scores serves only if the scale is positive


def run(arch: Architecture, call: AttentionCall, outputs: AttentionOutputs) -> None:
    from dualpath.triton_kernels.attention.forward import attention_forward
    from dualpath.triton_kernels.attention.metadata import attention_setup

    q, (out, lse) = call.q, outputs
    if out.numel() == 0:
        return
    (rows_q, heads, head_dim), (rows_k, kv_heads, head_dim_v) = q.shape[-3:], call.v.shape[-3:]
    group = heads // kv_heads
    tiles = tile_choice.choose(arch.family, head_dim, head_dim_v)
    workspace = q.new_empty(attention_metadata.workspace_words(call.batch), dtype=torch.int32)

    lengths = (call.cu_seqlens_q, call.cu_seqlens_k, call.seqlens_q, call.seqlens_k)
    runtime.launch(
        arch,
        attention_setup,
        1,
        workspace,
        *lengths,
        *(0 if tensor is None else tensor.stride(0) for tensor in lengths),
        batch=call.batch,
        rows_q=rows_q,
        rows_k=rows_k,
        rebase=int(call.rebase),
        window=call.left + call.right + 1,
        group=group,
        kv_heads=kv_heads,
        tile_rows=tiles.rows,
        DENSE=call.dense,
        BLOCK=16 if arch.family is CPU else 512,  # the interpreter scans element by element
        num_warps=8,
        enable_fp_fusion=False,
    )

    operands = [(tensor, dense_strides(tensor)) for tensor in (q, call.k, call.v, out)]
    unit = 1 if any(stride % 8 for _, strides in operands for stride in strides[:3]) else 8
    rows = rows_q * (call.batch if call.dense else 1)
    units = attention_metadata.max_units(rows, call.batch, heads, group, tiles.rows)
    runtime.launch(
        arch,
        attention_forward,
        max(1, min(units, arch.multiprocessors * tiles.resident)),
        workspace,
        *(
            argument
            for tensor, (entry, token, head, feature) in operands
            for argument in (tensor, entry // unit, token // unit, head // unit, feature)
        ),
        workspace.view(torch.float32) if lse is None else lse,  # a stand-in of the same type
        *lse_strides(lse, call.lse_token_major),
        sinks=call.sinks,
        sinks_stride=0 if call.sinks is None else call.sinks.stride(0),
        batch=call.batch,
        dense=int(call.dense),
        rows_q=rows_q,
        rows_k=rows_k,
        kv_heads=kv_heads,
        group=group,
        bottom_right=int(call.bottom_right),
        left=call.left,
        right=call.right,
        scale=call.scale,
        softcap=call.softcap,
        clear_out=int(call.out is None),
        write_lse=int(lse is not None),
        keys_in_cache=attention_metadata.L2_BYTES_IN_USE // (2 * (head_dim + head_dim_v)),
        SHAPE=Shape(
            tiles.rows,
            tiles.keys,
            head_dim,
            head_dim_v,
            *tile_choice.feature_widths(head_dim, head_dim_v),
            stride_unit=unit,
            huge_strides=max(call.k.stride(-3), call.v.stride(-3)) * tiles.keys >= 1 << 31,
            softcap=call.softcap > 0,
            scale_first=call.scale < 1e-30,
        ),
        num_warps=tiles.warps,
        num_stages=tiles.stages,
        enable_fp_fusion=True,
        **({} if arch.family is AMD else {"maxnreg": tiles.registers}),
    )
