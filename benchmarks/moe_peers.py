"""Other libraries' SwiGLU expert layers, behind dualpath's argument names."""

import functools
import importlib
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm, silu

# These are the Hopper tiles that SonicMoE's authors chose: rows, columns, and whether to ping-pong.
_SONIC_TILES = ((128, 256, False), (128, 192, True), (128, 128, True))
_SONIC_COMBINE = "sonicmoe.functional.reduction_over_k_gather"


def torch_layer(
    x: Tensor, up: Tensor, down: Tensor, expert_ids: Tensor, expert_weights: Tensor
) -> Tensor:
    """Two `grouped_mm`s, with sorting, gathering and combining in torch. It reads no value."""
    (tokens, top_k), experts = expert_ids.shape, torch.arange(len(up), device=x.device)
    sorted_ids, order = expert_ids.flatten().sort(stable=True)
    offsets = torch.searchsorted(sorted_ids, experts, right=True, out_int32=True)
    gate, linear = grouped_mm(x.index_select(0, order // top_k), up.mT, offs=offsets).chunk(2, 1)
    rows = grouped_mm(silu(gate) * linear, down.mT, offs=offsets)
    by_token = torch.empty_like(rows).index_copy_(0, order, rows).view(tokens, top_k, -1)
    return (by_token * expert_weights.to(x.dtype)[..., None]).sum(1)


def sonic_unavailable() -> str | None:
    try:
        importlib.import_module("sonicmoe.functional")
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def sonic_arguments(given: dict[str, Any]) -> dict[str, Any]:
    """It prefers gate and linear rows that alternate, and takes int32 ids."""
    up = given["up"].unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)
    return given | {"up": up, "expert_ids": given["expert_ids"].int()}


def sonic_layer(
    x: Tensor, up: Tensor, down: Tensor, expert_ids: Tensor, expert_weights: Tensor
) -> Tensor:
    """What SonicMoE 0.1.2's top-k layer runs after its router.

    Its public function for given routing allows any K for each token, and so does more work.
    """
    sonic = importlib.import_module("sonicmoe.functional")
    (tokens, top_k), experts, rows = expert_ids.shape, len(up), expert_ids.numel()
    counts, offsets, *indices = (
        expert_ids.new_empty(n) for n in (experts, experts + 1, *[rows] * 3)
    )
    sonic.TC_topk_router_metadata_triton(expert_ids, experts, counts, offsets, *indices)
    routed, infers = (*indices, None, False, sonic.ActivationType.SWIGLU), not x.requires_grad
    results = sonic._UpProjection.apply(
        x, up.permute(1, 2, 0), None, offsets, rows, top_k, *routed, infers, False
    )
    out: Tensor = sonic._DownProjection.apply(
        *results, down.permute(1, 2, 0), None, expert_weights, offsets, tokens, top_k, *routed
    )
    return out


@functools.cache
def shorten_sonic_tuning() -> None:
    """Left alone, quack times some twenty tiles for each GEMM and shape, for many minutes."""
    from triton.testing import do_bench

    tuner = importlib.import_module("quack.autotuner").Autotuner
    valid_configs = tuner.prune_configs

    def is_tried(config: Any) -> bool:
        tile = config.tile_m, config.tile_n, config.pingpong
        return tile in _SONIC_TILES and config.cluster_n == 1 and not config.swap_ab

    def few_configs(self: Any, arguments: dict[str, Any]) -> list[Any]:
        self._do_bench = functools.partial(do_bench, warmup=5, rep=25)
        valid = valid_configs(self, arguments)
        return [each for each in valid if is_tried(each.kwargs["config"])] or list(valid)

    tuner.prune_configs = few_configs
    # The combine has dozens of shapes of its own. Those with long rows read at full speed.
    combine = importlib.import_module(_SONIC_COMBINE).token_gather_sum_kernel
    combine.configs = [x for x in combine.configs if _is_tried_for_combine(x)]
    combine.do_bench = functools.partial(do_bench, warmup=2, rep=5)


def _is_tried_for_combine(config: Any) -> bool:
    shape = config.kwargs["BLOCK_K"], config.kwargs["BLOCK_H"]
    return config.num_warps == 4 and shape in ((1, 1024), (2, 1024), (1, 2048))
