"""Times whole transformers models with random weights, on dualpath and on sdpa. Needs a GPU."""

import argparse
import gc
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
import transformers
from rich.console import Console
from rich.table import Table
from torch import Tensor

from benchmarks import timing
from dualpath.cli.common import installed_version
from dualpath.integrations.transformers import register

FLASH = "flash_attention_4"
NEW_TOKENS = 32
_FEWEST_ROUNDS = 8

# The vocabulary is cut along with the depth, or the head would outweigh the layers.
_VOCABULARY = 8192
_TEXT = {"vocab_size": _VOCABULARY, "head_dim": 128, "num_key_value_heads": 8, "eos_token_id": None}
_WIDE = _TEXT | {"hidden_size": 4096, "num_attention_heads": 32}
_MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "llama-8b": ("LlamaForCausalLM", _WIDE | {"intermediate_size": 14336, "num_hidden_layers": 8}),
    "qwen3-8b": ("Qwen3ForCausalLM", _WIDE | {"intermediate_size": 12288, "num_hidden_layers": 2}),
    "qwen3-0.6b": (
        "Qwen3ForCausalLM",
        _TEXT
        | {"hidden_size": 1024, "num_attention_heads": 16}
        | {"intermediate_size": 3072, "num_hidden_layers": 4},
    ),
    "tower": (
        "Qwen2_5_VisionTransformerPretrainedModel",
        {"hidden_size": 1280, "depth": 4, "fullatt_block_indexes": [3]},
    ),
}
_LONG = (2048, 1600, 1200, 800)


def _padded(lengths: tuple[int, ...], device: torch.device) -> tuple[Tensor, Tensor]:
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    return torch.randint(_VOCABULARY, mask.shape).to(device), mask.long().to(device)


def generating(lengths: tuple[int, ...], model: Any) -> Callable[[], Tensor]:
    ids, mask = _padded(lengths, model.device)
    options = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "pad_token_id": 0}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    mask = mask.flip(1)
    return lambda: model.generate(ids, attention_mask=mask, **options).logits[0]


def _training(model: Any, loss: Callable[[], Tensor], first: Tensor) -> Callable[[], Tensor]:
    def step() -> Tensor:
        model.zero_grad()
        loss().backward()
        assert first.grad is not None
        return first.grad

    model.train()
    return step


def _on_text(model: Any, batch: dict[str, Any]) -> Callable[[], Tensor]:
    first = model.model.layers[0].self_attn.v_proj.weight
    return _training(model, lambda: model(**batch, use_cache=False).loss, first)


def training_padded(lengths: tuple[int, ...], model: Any) -> Callable[[], Tensor]:
    ids, mask = _padded(lengths, model.device)
    labels = ids.masked_fill(mask == 0, -100)
    return _on_text(model, {"input_ids": ids, "attention_mask": mask, "labels": labels})


def training_packed(lengths: tuple[int, ...], model: Any) -> Callable[[], Tensor]:
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    rows = [{"input_ids": torch.randint(_VOCABULARY, (n,)).tolist()} for n in lengths]
    batch = collate(rows).items()
    return _on_text(model, {x: y.to(model.device) if torch.is_tensor(y) else y for x, y in batch})


def training_tower(pixels: int, model: Any) -> Callable[[], Tensor]:
    config = model.config
    side, values = (
        pixels // config.patch_size,
        3 * config.temporal_patch_size * config.patch_size**2,
    )
    patches = torch.randn(side * side, values).to(model.device, model.dtype)
    grid = torch.tensor([[1, side, side]], device=model.device)

    def loss() -> Tensor:
        result: Tensor = model(patches, grid_thw=grid).pooler_output.float().square().mean()
        return result

    return _training(model, loss, model.blocks[0].attn.qkv.weight)


class Case(NamedTuple):
    title: str
    model: str
    workload: Callable[[Any, Any], Callable[[], Tensor]]
    sizes: Any
    calls: int  # How many make one sample.
    with_flash: bool = False


CASES = {
    "generate": Case(
        "`generate`, Llama 3 8B's shape, 8 layers; batch 1", "llama-8b", generating, (1024,), 1
    ),
    "generate-padded": Case(
        "The same, batch 8, padded", "llama-8b", generating, tuple(range(1024, 512, -64)), 1
    ),
    "padded": Case(
        "Training step, Qwen3-8B's shape, 2 layers; padded", "qwen3-8b", training_padded, _LONG, 2,
        with_flash=True,
    ),
    "padding-free": Case(
        "The same, padding-free", "qwen3-8b", training_packed, _LONG, 2, with_flash=True
    ),
    "full": Case(
        "The same, full rows with an all-ones mask", "qwen3-8b", training_padded, (2048,) * 4, 2
    ),
    "small": Case(
        "Training step, Qwen3-0.6B's shape, 4 layers; 8 x 256, padded", "qwen3-0.6b",
        training_padded, tuple(range(256, 128, -16)), 3,
    ),
    "tower": Case(
        "Qwen2.5-VL's tower, 4 layers, one 896 px image; forward and backward", "tower",
        training_tower, 896, 2,
    ),
}  # fmt: skip


def build(name: str, device: str = "cuda", **changes: Any) -> Any:
    from transformers.models.qwen2_5_vl import modeling_qwen2_5_vl

    register()
    class_name, sizes = _MODELS[name]
    kind = getattr(modeling_qwen2_5_vl if name == "tower" else transformers, class_name)
    torch.manual_seed(0)
    with torch.device(device):
        return kind._from_config(kind.config_class(**sizes | changes), dtype=torch.bfloat16)


def contenders(case: Case) -> list[str]:
    has_flash = case.with_flash and installed_version("flash-attn-4")
    return ["sdpa", "dualpath", *([FLASH] if has_flash else [])]


def first_call(job: tuple[str, str]) -> None:
    case = CASES[job[0]]
    model = build(case.model, "cuda", **{} if case.model == "tower" else {"num_hidden_layers": 1})
    model.set_attn_implementation(job[1])
    case.workload(case.sizes, model)()


def check(model: Any, run: Callable[[], Tensor], names: list[str]) -> None:
    """The first token's logits, or the first layer's gradient, must be sdpa's."""
    results = {}
    for name in names:
        model.set_attn_implementation(name)
        results[name] = run().float()
        error = (results[name] - results["sdpa"]).norm() / results["sdpa"].norm()
        if not error < 0.1:
            raise AssertionError(f"{name} is {error:.0%} away from sdpa")


def _is_noisy(ratios: list[float]) -> bool:
    """Whether their mean's standard error is above a twentieth of its distance from 1, or 0.1%."""
    error = statistics.stdev(ratios) / len(ratios) ** 0.5
    return bool(error > max(abs(statistics.mean(ratios) - 1) / 20, 0.001))


def measure(case: Case, model: Any, seconds: float) -> dict[str, Any]:
    """The contenders take turns on one model, so that a slow spell falls on all of them."""
    run, names = case.workload(case.sizes, model), contenders(case)
    check(model, run, names)
    samples: dict[str, list[float]] = {name: [] for name in names}
    gc.collect()
    gc.freeze()  # A full collection would land on one contender.
    ratios, deadline = list[float](), time.perf_counter() + seconds
    while len(ratios) < _FEWEST_ROUNDS or (time.perf_counter() < deadline and _is_noisy(ratios)):
        for name in names[:: -1 if len(ratios) % 2 else 1]:
            model.set_attn_implementation(name)
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(case.calls):
                run()
            torch.cuda.synchronize()
            samples[name].append((time.perf_counter() - start) / case.calls * 1e3)
        ratios.append(samples["sdpa"][-1] / samples["dualpath"][-1])
    gc.unfreeze()
    return {
        "title": case.title,
        "ms": {name: statistics.median(times) for name, times in samples.items()},
        "speedup": statistics.median(ratios),
        "rounds": len(ratios),
        "quartiles": statistics.quantiles(ratios)[::2],
    }


def show(report: dict[str, Any]) -> None:
    names = ("dualpath", "sdpa", FLASH)
    table = Table("case", *names, "against sdpa", title=f"Milliseconds on {report['card']}")
    for name, case in report["cases"].items():
        times = (f"{case['ms'][x]:.1f}" if x in case["ms"] else "-" for x in names)
        table.add_row(name, *times, f"{case['speedup']:.2f}x")
    Console().print(table)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    parser.add_argument("--case", action="append", choices=CASES, help="default: all")
    parser.add_argument("--seconds", type=float, default=12, help="most for a case; default: 12")
    options = timing.parse_arguments(parser)
    cases = {name: CASES[name] for name in options.case or CASES}
    jobs = [(name, x) for name, case in cases.items() for x in contenders(case)[1:]]
    with ThreadPoolExecutor(1) as background:
        compiled = background.submit(timing.fill_caches, first_call, jobs)
        models = {name: build(name) for name in {case.model for case in cases.values()}}
        for case in cases.values():  # sdpa compiles too, once for each length.
            case.workload(case.sizes, models[case.model])()
        compiled.result()
    report: dict[str, Any] = timing.environment() | {"cases": {}}
    report["versions"]["transformers"] = transformers.__version__
    for name, case in cases.items():
        report["cases"][name] = measure(case, models[case.model], options.seconds)
        timing.save(report, options.json)  # A later failure then loses nothing.
    show(report)


if __name__ == "__main__":
    main()
