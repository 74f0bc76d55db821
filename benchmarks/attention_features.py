"""Times key ranges, dropout, ALiBi and small pages on both paths, beside the peers. Needs a GPU."""

import argparse
import contextlib
import functools
from typing import Any

import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor

from benchmarks import attention as forward
from benchmarks import attention_backward as backward
from benchmarks import attention_cases as cases
from benchmarks import serving_cases, timing
from benchmarks.attention_peers import Arguments
from benchmarks.markdown import PATHS, PEER
from dualpath.cli.common import installed_version

DROPOUT = 0.1
_DOCUMENTS = [5000, 3100, 2600, 2200, 1500, 1100, 584, 300]
_PREFIX_LM = {"q_lens": _DOCUMENTS, "heads_q": 16, "heads_kv": 16, "head_dim": 128, "causal": False}
_BLOCK_LIST = "num_blocks", "indices"
TRAINING = [
    *((option, name) for name in backward.HEADLINE for option in ("plain", "dropout", "ALiBi")),
    ("prefix-LM", "documents"),
]
PAGES = [(size, name) for name in ("decode-64", "serving") for size in (0, 48, 1)]


def _prefix_lm_ranges() -> Tensor:
    """A quarter of each document is a prefix, whose tokens all see each other."""
    ends = torch.cat([torch.arange(1, n + 1).clamp(min=n // 4) for n in _DOCUMENTS])
    return torch.stack([torch.zeros_like(ends), ends], 1).to("cuda", torch.int32)


def _flash_attn_4_mask_mod(given: Arguments) -> timing.Function:
    """The documents are one sequence to it. Its lists of blocks are built beforehand."""
    from cutlass import Int32, cute
    from flash_attn.cute import flash_attn_func, utils
    from flash_attn.cute.block_sparsity import BlockSparseTensorsTorch
    from torch.nn.attention.flex_attention import create_block_mask

    @cute.jit
    def mask_mod(batch: Any, head: Any, query: Any, key: Any, lengths: Any, bounds: Any) -> Any:
        start = utils.scalar_to_ssa(bounds[0][query[0]], Int32)
        end = utils.scalar_to_ssa(bounds[1][query[0]], Int32)
        return (key >= start) & (key < end)

    prefix, tokens = given["cu_seqlens_q"], len(given["q"])
    first_rows = prefix[:-1].repeat_interleave(prefix.diff().long())
    starts, ends = (given["key_ranges"][:, side] + first_rows for side in range(2))
    mask = create_block_mask(
        lambda batch, head, i, j: (j >= starts[i]) & (j < ends[i]), None, None, tokens, tokens
    )
    by_queries, by_keys = (
        BlockSparseTensorsTorch(
            *(getattr(mask, f"{kind}{side}_{x}") for kind in ("", "full_") for x in _BLOCK_LIST),
            block_size=mask.BLOCK_SIZE,
        )
        for side in ("kv", "q")
    )
    options = {"mask_mod": mask_mod, "aux_tensors": [starts, ends]}
    options |= {"block_sparse_tensors": by_queries, "block_sparse_tensors_bwd": by_keys}
    return lambda: flash_attn_func(*(given[x][None] for x in "qkv"), **options)[0].squeeze(0)


def _torch_flash(given: Arguments) -> timing.Function:
    names = "q", "k", "v", "cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"
    arguments = *(given[name] for name in names), given.get("dropout", 0.0), given["causal"], False
    return lambda: torch.ops.aten._flash_attention_forward(*arguments)[0]


def _training(option: str, name: str) -> tuple[Arguments, Tensor, dict[str, timing.Function]]:
    _, given, dout = backward.trainable(cases.WORKLOADS.get(name, _PREFIX_LM))
    heads, peers = given["q"].shape[1], {}
    if option == "prefix-LM":
        given["key_ranges"] = _prefix_lm_ranges()
        if installed_version(PEER):
            peers[PEER] = _flash_attn_4_mask_mod(given)
    elif option == "ALiBi":
        given["alibi_slopes"] = 2 ** (-8 / heads * torch.arange(1.0, heads + 1, device="cuda"))
    else:
        given["dropout"] = DROPOUT * (option == "dropout")
        peers["torch"] = _torch_flash(given)
    return given, dout, forward.bound(given, {}) | peers


def _seeded(function: timing.Function) -> Tensor:
    torch.manual_seed(0)
    result: Tensor = function()
    return result


def measure_training(option: str, name: str) -> dict[str, Any]:
    """Results are checked against Triton's, except that torch's dropout has another mask."""
    given, dout, functions = _training(option, name)
    seeded = {who: functools.partial(_seeded, run) for who, run in functions.items()}
    passes = {who: backward.backward_of(run, given, dout) for who, run in seeded.items()}
    rows = len(dout)
    for who in functions.keys() - {"triton", "torch" * (option == "dropout")}:
        forward.check(who, seeded[who](), seeded["triton"](), rows)
        backward.check(who, passes[who](), passes["triton"](), [rows] * 3)
    return {
        "forward": timing.device_times(functions, ms=30),
        "backward": timing.device_times(passes, ms=30, graph=False),
    }


def _paged(size: int, name: str) -> dict[str, timing.Function]:
    given = serving_cases.in_bf16(name)
    return forward.bound(serving_cases.in_pages(given, size) if size else given, {})


def measure_pages(size: int, name: str) -> dict[str, Any]:
    functions = _paged(size, name)
    ours, theirs = (function() for function in functions.values())
    forward.check("cute", ours, theirs, len(ours))
    return {"forward": timing.device_times(functions, ms=30)}


def _first_calls(job: tuple[Any, str, int]) -> None:
    option, name, index = job
    with contextlib.suppress(Exception):  # It is reported when it fails again.
        if isinstance(option, int):
            list(_paged(option, name).values())[index]()
        else:
            given, dout, functions = _training(option, name)
            backward.backward_of(list(functions.values())[index], given, dout)()


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.attention_features", description=__doc__
    )
    options = timing.parse_arguments(parser)
    jobs = [(*case, path) for case in (*TRAINING, *PAGES) for path in range(len(PATHS))]
    timing.fill_caches(_first_calls, [(*TRAINING[-1], -1), *jobs])
    report: dict[str, Any] = timing.environment() | {"cases": {}}
    runs = [
        (name, f"pages of {n}" if n else "unpaged", functools.partial(measure_pages, n, name))
        for n, name in PAGES
    ]
    runs += [(name, x, functools.partial(measure_training, x, name)) for x, name in TRAINING]
    for name, label, measure in track(runs, "Timing", console=Console(stderr=True)):
        result = measure()
        report["cases"].setdefault(name, {})[label] = result
        timing.save(report, options.json)  # A peer's crash then loses nothing.
        print(name, label, {x: {k: round(us) for k, us in y.items()} for x, y in result.items()})


if __name__ == "__main__":
    main()
