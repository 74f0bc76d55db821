"""Trains a dense and an expert language model with each recipe, and plots the losses beside BF16's.

    python examples/train_recipes.py --plot losses.svg

The text is Python's standard library, byte by byte. A recipe is compared with the BF16 run that has
its initial weights and batches. A second seed shows how far BF16 runs differ among themselves.
Without a GPU the models are tiny. The plot needs matplotlib.
"""

import argparse
import importlib.util
import json
import math
import statistics
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

import dualpath

MODELS = ("dense", "experts")
BYTES = 256

Curves = dict[str, list[float]]


class Run(NamedTuple):
    recipe: str | None
    seed: int = 0

    @property
    def baseline(self) -> str:
        """The BF16 run with the same initial weights, or the first for a BF16 run."""
        return "bf16, seed 1" if self.recipe and self.seed else "bf16"


RUNS = {
    "bf16": Run(None),
    "bf16, seed 1": Run(None, seed=1),
    "blockfp8": Run("blockfp8"),
    "mxfp8": Run("mxfp8"),
    "nvfp4": Run("nvfp4"),
    "nvfp4, seed 1": Run("nvfp4", seed=1),
}


class Config(NamedTuple):
    layers: int = 4
    width: int = 1024
    head_size: int = 64
    experts: int = 8
    top_k: int = 2
    context: int = 256
    batch: int = 32
    learning_rate: float = 1e-3

    @property
    def inner(self) -> int:
        """The chosen experts have this width together."""
        return 2 * self.width


TINY = Config(layers=1, width=64, head_size=32, experts=4, context=32, batch=4, learning_rate=4e-3)


def read_text() -> Tensor:
    """Test suites are left out, since many installations lack them."""
    root, skipped = Path(sysconfig.get_path("stdlib")), {"site-packages", "test", "tests"}
    files = [*root.glob("*.py")]
    for folder in root.iterdir():
        if folder.name not in skipped:
            files += [x for x in folder.glob("*.py") if x.is_file()]
    text = bytearray().join(file.read_bytes() for file in sorted(files))
    return torch.frombuffer(text, dtype=torch.uint8)


class Dense(nn.Module):
    def __init__(self, config: Config, recipe: str | None) -> None:
        super().__init__()
        self.up = dualpath.nn.Linear(config.width, 2 * config.inner, bias=False, recipe=recipe)
        self.down = dualpath.nn.Linear(config.inner, config.width, bias=False, recipe=recipe)

    def forward(self, x: Tensor) -> tuple[Tensor, float]:
        return self.down(dualpath.gated_activation(self.up(x), "swiglu")), 0.0


class Experts(nn.Module):
    def __init__(self, config: Config, recipe: str | None) -> None:
        super().__init__()
        self.recipe, self.top_k, inner = recipe, config.top_k, config.inner // config.top_k
        self.router = nn.Linear(config.width, config.experts, bias=False)
        self.up, self.down = (
            nn.Parameter(torch.empty(config.experts, n, k).uniform_(-(k**-0.5), k**-0.5))
            for n, k in ((2 * inner, config.width), (config.width, inner))
        )

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the result, and a loss that spreads the tokens over the experts."""
        tokens = x.flatten(0, 1)
        scores = self.router(tokens).float().softmax(1)
        shares, ids = scores.topk(self.top_k)
        out = dualpath.moe(tokens, self.up, self.down, ids, shares, recipe=self.recipe)
        load = torch.zeros_like(scores).scatter_(1, ids, 1 / self.top_k).mean(0)
        return out.view_as(x), 0.01 * len(load) * (load * scores.mean(0)).sum()


class Layer(nn.Module):
    def __init__(self, config: Config, mlp: nn.Module) -> None:
        super().__init__()
        self.head_size, self.mlp = config.head_size, mlp
        self.attention_norm, self.mlp_norm = (nn.RMSNorm(config.width, 1e-5) for _ in range(2))
        self.q_norm, self.k_norm = (nn.RMSNorm(config.head_size, 1e-5) for _ in range(2))
        self.smear = nn.Parameter(torch.linspace(0, 1, config.width // config.head_size)[:, None])
        self.qkv = nn.Linear(config.width, 3 * config.width, bias=False)
        self.attention_out = nn.Linear(config.width, config.width, bias=False)

    def forward(self, x: Tensor, *rotary: Tensor) -> tuple[Tensor, Tensor | float]:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(2, (3, -1, self.head_size)).unbind(2)
        # Mixing in the previous key lets a single layer copy from earlier text. Otherwise that is
        # learnt at a step that luck decides, which moves the final loss by several percent.
        k = torch.lerp(k.float(), functional.pad(k, (0, 0, 0, 0, 1, -1)).float(), self.smear)
        q, k = self.q_norm(q.float()), self.k_norm(k)
        q, k = (dualpath.rotary(each.to(v.dtype), *rotary) for each in (q, k))
        x = x + self.attention_out(dualpath.attention(q, k, v, causal=True).flatten(2))
        out, balance = self.mlp(self.mlp_norm(x))
        return x + out, balance


class Model(nn.Module):
    """Qwen3's layers, with FP32 weights and residuals. Routers and the head stay in BF16."""

    def __init__(self, config: Config, kind: str, run: Run) -> None:
        super().__init__()
        self.embedding = nn.Parameter(0.1 * torch.randn(BYTES, config.width))
        self.frequencies = nn.Buffer(
            1e-4 ** (torch.arange(0, config.head_size, 2) / config.head_size)
        )
        mlp = Dense if kind == "dense" else Experts
        self.layers = nn.ModuleList(
            Layer(config, mlp(config, run.recipe)) for _ in range(config.layers)
        )
        self.norm = nn.RMSNorm(config.width, 1e-5)
        self.head = nn.Linear(config.width, BYTES, bias=False)
        dualpath.nn.convert(self.layers, run.recipe, lambda _, name: "mlp" not in name)

    def forward(self, text: Tensor) -> tuple[Tensor, Tensor]:
        """The loss of predicting each next byte, and that plus the routers' losses."""
        x, extra = functional.embedding(text[:, :-1], self.embedding), 0.0
        positions = torch.arange(x.shape[1], device=x.device)
        angles = positions[:, None] * self.frequencies
        rotary = angles.cos(), angles.sin(), positions
        with torch.autocast(x.device.type, torch.bfloat16):
            for layer in self.layers:
                x, balance = layer(x, *rotary)
                extra = extra + balance
            logits = self.head(self.norm(x))
        loss = functional.cross_entropy(logits.flatten(0, 1).float(), text[:, 1:].flatten())
        return loss, loss + extra


def captured(step: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """These models are so small that the host would limit an eager step."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        loss = step()

    def replay() -> Tensor:
        graph.replay()
        return loss.clone()

    return replay


def train(config: Config, kind: str, run: str, text: Tensor, steps: int) -> list[float]:
    """Returns each step's loss. All runs get the same batches, so that their losses compare."""
    device = text.device
    torch.manual_seed(RUNS[run].seed)
    model, rate = Model(config, kind, RUNS[run]).to(device), torch.zeros((), device=device)
    optimizer = torch.optim.AdamW(
        model.parameters(), rate, (0.9, 0.95), fused=True, capturable=text.is_cuda
    )
    generator, window = torch.Generator().manual_seed(0), torch.arange(config.context + 1)
    starts = torch.randint(len(text) - len(window), (steps, config.batch, 1), generator=generator)
    window, batch = window.to(device), starts[0].to(device, copy=True)

    def step() -> Tensor:
        loss, total = model(text[batch + window].long())
        total.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    losses: list[Tensor] = []
    take_step: Callable[[], Tensor] = step
    for i, own_starts in enumerate(starts.to(device)):
        batch.copy_(own_starts)
        decay = 0.55 + 0.45 * math.cos(math.pi * i / steps)
        rate.fill_(config.learning_rate * min((i + 1) * 20 / steps, decay))
        if i == 2 and text.is_cuda:  # By now, every kernel has been compiled.
            take_step = captured(step)
        losses.append(take_step())
    return torch.stack(losses).tolist()


def final_loss(losses: list[float]) -> float:
    """The mean over the last tenth of the steps."""
    return statistics.fmean(losses[-math.ceil(len(losses) / 10) :])


def plot(results: dict[str, Curves], title: str, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4.5 * len(results), 5.5), layout="constrained")
    grid = figure.subplots(2, len(results), sharex=True, sharey="row", squeeze=False)
    for (kind, curves), (above, below) in zip(results.items(), grid.T, strict=True):
        span = math.ceil(len(curves["bf16"]) / 40)
        means = {run: torch.tensor(x).unfold(0, span, span).mean(1) for run, x in curves.items()}
        for run, mean in means.items():
            steps = span * torch.arange(1, len(mean) + 1)
            style = {"label": run, "linestyle": "-" if RUNS[run].recipe else "--", "linewidth": 1.2}
            above.plot(steps, mean, **style)
            below.plot(steps, 100 * (mean / means[RUNS[run].baseline] - 1), **style)
        above.set_title(kind)
        below.set_xlabel("Step")
    grid[0, 0].set_ylabel("Loss, in nats per byte")
    grid[1, 0].set_ylabel("Above bf16, in %")
    grid[0, 0].legend(frameon=False)
    figure.suptitle(title, fontsize=11)
    with matplotlib.rc_context({"svg.hashsalt": "dualpath", "svg.fonttype": "none"}):
        figure.savefig(path)


def main(arguments: list[str] | None = None) -> dict[str, Curves]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", action="append", choices=MODELS, help="default: both")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--width", type=int, help="a multiple of 64 (default: 1024 on a GPU)")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the losses here")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every step's loss here")
    options = parser.parse_args(arguments)
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    if options.width is not None and (options.width < 1 or options.width % 64):
        parser.error("--width must be a positive multiple of 64")
    if options.plot and not importlib.util.find_spec("matplotlib"):
        parser.error("--plot needs matplotlib; pip install it")
    for path in filter(None, (options.plot, options.json)):
        if not path.parent.is_dir():
            parser.error(f"{path} can't be written, because {path.parent} is not a folder")
    on_gpu = torch.cuda.is_available()
    config, text = Config() if on_gpu else TINY, read_text().to("cuda" if on_gpu else "cpu")
    config = config._replace(width=options.width or config.width)
    where = torch.cuda.get_device_name() if on_gpu else "a CPU, on the reference path"
    print(f"{options.steps} steps on {where}, over {len(text) / 1e6:.1f} MB of text\n{config}")
    results: dict[str, Curves] = {kind: {} for kind in options.model or MODELS}
    for kind, curves in results.items():
        for run in RUNS:
            curves[run] = train(config, kind, run, text, options.steps)
            loss, base = final_loss(curves[run]), final_loss(curves[RUNS[run].baseline])
            print(f"{kind:8} {run:23} loss {loss:.4f}  {loss / base - 1:+.2%}", flush=True)
            if options.json:
                record = {"version": 1, "on": where, "config": config._asdict(), "losses": results}
                options.json.write_text(json.dumps(record))
    if options.plot:
        size = f"width {config.width}, depth {config.layers}, {config.batch * config.context} bytes"
        plot(results, f"Python's standard library on {where}: {size} a step", options.plot)
    return results


if __name__ == "__main__":
    main()
