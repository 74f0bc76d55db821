"""Trains a small Llama on packed sequences whose number and lengths change with every step.

    python examples/train_llama.py --mode compile

The token count is fixed and the lengths are only ever values in a tensor, so one compiled graph, or
one CUDA graph, serves every step. Without a GPU it trains a tiny model.
"""

import argparse
import itertools
import math
import random
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

import dualpath

MODES = ("eager", "compile", "graph")
NO_TARGET = -100


class Config(NamedTuple):
    layers: int = 4
    heads: int = 8
    kv_heads: int = 2
    head_size: int = 128
    mlp_width: int = 2816
    vocabulary: int = 1024
    topics: int = 16
    topic_words: int = 128
    tokens: int = 32768  # Every step has this many.
    shortest: int = 256
    longest: int = 8192
    learning_rate: float = 2e-4

    @property
    def width(self) -> int:
        return self.heads * self.head_size


TINY = Config(
    layers=1, heads=4, kv_heads=2, head_size=16, mlp_width=64, vocabulary=16, topics=8,
    topic_words=4, tokens=256, shortest=8, longest=64, learning_rate=5e-3,
)  # fmt: skip


class Batch(NamedTuple):
    tokens: Tensor
    targets: Tensor
    positions: Tensor
    cu_seqlens: Tensor  # Its last entry repeats, so that every batch has the same shapes.


def make_batches(config: Config, steps: int, device: torch.device, seed: int = 0) -> list[Batch]:
    """Each sequence draws its tokens from the words of one topic.

    Topics share words, so a model has to attend to earlier tokens of the same sequence to tell
    which topic it is in. One that can reaches a loss near `log(topic_words)`.
    """
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    shuffled = torch.rand(config.topics, config.vocabulary, generator=generator).argsort()
    plans = [_draw_lengths(config, rng) for _ in range(steps)]
    capacity, batches = max(map(len, plans)), []
    for plan in plans:
        lengths = torch.tensor(plan)
        topics = torch.randint(config.topics, lengths.shape, generator=generator)
        words = torch.randint(config.topic_words, (config.tokens,), generator=generator)
        tokens = shuffled[topics.repeat_interleave(lengths), words]
        targets = tokens.roll(-1).index_fill(0, lengths.cumsum(0) - 1, NO_TARGET)
        positions = torch.cat([torch.arange(length) for length in plan])
        edges = itertools.accumulate(plan + [0] * (capacity - len(plan)), initial=0)
        cu_seqlens = torch.tensor(list(edges), dtype=torch.int32)
        batches.append(Batch(*(x.to(device) for x in (tokens, targets, positions, cu_seqlens))))
    return batches


def _draw_lengths(config: Config, rng: random.Random) -> list[int]:
    """Log-uniform, with the last one cut to fill the step."""
    lengths, room = [], config.tokens
    while room:
        length = round(config.shortest * (config.longest / config.shortest) ** rng.random())
        lengths.append(min(length, room))
        room -= lengths[-1]
    return lengths


# (q, k, v, cu_seqlens, a bound on the lengths) -> out
Attention = Callable[[Tensor, Tensor, Tensor, Tensor, int], Tensor]


def dualpath_attention(q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, longest: int) -> Tensor:
    out: Tensor = dualpath.varlen_attention(q, k, v, cu_seqlens_q=cu_seqlens, causal=True)
    return out


def rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


class Layer(nn.Module):
    def __init__(self, config: Config, attention: Attention) -> None:
        super().__init__()
        self.attention, self.longest = attention, config.longest
        self.head_counts = [config.heads, config.kv_heads, config.kv_heads]
        self.attention_norm = nn.RMSNorm(config.width, eps=1e-5)
        self.qkv = nn.Linear(config.width, sum(self.head_counts) * config.head_size, bias=False)
        self.attention_out = nn.Linear(config.width, config.width, bias=False)
        self.mlp_norm = nn.RMSNorm(config.width, eps=1e-5)
        self.gate_and_up = nn.Linear(config.width, 2 * config.mlp_width, bias=False)
        self.down = nn.Linear(config.mlp_width, config.width, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, cu_seqlens: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).view(x.shape[0], sum(self.head_counts), -1)
        q, k, v = qkv.split(self.head_counts, 1)
        out = self.attention(rotary(q, cos, sin), rotary(k, cos, sin), v, cu_seqlens, self.longest)
        x = x + self.attention_out(out.flatten(1))
        hidden = dualpath.gated_activation(self.gate_and_up(self.mlp_norm(x)), "swiglu")
        result: Tensor = x + self.down(hidden)
        return result


class Llama(nn.Module):
    """FP32 weights and residuals, with matmuls and attention in BF16."""

    def __init__(self, config: Config, attention: Attention) -> None:
        super().__init__()
        self.embedding = nn.Embedding(config.vocabulary, config.width)
        self.layers = nn.ModuleList(Layer(config, attention) for _ in range(config.layers))
        self.norm = nn.RMSNorm(config.width, eps=1e-5)
        self.head = nn.Linear(config.width, config.vocabulary, bias=False)
        frequencies = 10000 ** -(torch.arange(0, config.head_size, 2) / config.head_size)
        angles = torch.arange(config.longest)[:, None, None] * frequencies
        self.cos, self.sin = (nn.Buffer(x.bfloat16()) for x in (angles.cos(), angles.sin()))

    def forward(self, batch: Batch) -> Tensor:
        """The mean loss."""
        x = self.embedding(batch.tokens)
        cos, sin = self.cos[batch.positions], self.sin[batch.positions]
        # A CUDA graph has to record the casts of the weights, so they must not be cached.
        with torch.autocast(x.device.type, torch.bfloat16, cache_enabled=False):
            for layer in self.layers:
                x = layer(x, cos, sin, batch.cu_seqlens)
            logits = self.head(self.norm(x))
        return functional.cross_entropy(logits.float(), batch.targets, ignore_index=NO_TARGET)


class Trainer:
    def __init__(
        self,
        config: Config,
        device: torch.device,
        attention: Attention = dualpath_attention,
        compiled: bool = False,
    ) -> None:
        self.device = device
        with device:
            self.model = Llama(config, attention)
        self.loss = torch.compile(self.model, fullgraph=True) if compiled else self.model
        self.optimizer = torch.optim.AdamW(
            self.model.parameters(), config.learning_rate, betas=(0.9, 0.95), fused=True
        )
        self.reset()

    @torch.no_grad()
    def reset(self) -> None:
        """Returns to the seeded start, in place."""
        generator = torch.Generator(self.device).manual_seed(0)
        for parameter in self.model.parameters():
            if parameter.ndim == 1:
                parameter.fill_(1)
            else:
                parameter.normal_(0, 0.02, generator=generator)
        for state in self.optimizer.state.values():
            for tensor in state.values():
                tensor.zero_()

    def step(self, batch: Batch) -> Tensor:
        loss: Tensor = self.loss(batch)
        loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()

    def warm_up(self, batch: Batch) -> None:
        """Compiles the kernels and allocates the optimizer's state. The loss curve is unchanged."""
        for _ in range(2):
            self.step(batch)
        self.reset()

    def captured_step(self, example: Batch) -> Callable[[Batch], Tensor]:
        """`step` as one CUDA graph, from the seeded start. Its inputs are rewritten in place."""
        inputs = Batch(*(x.clone() for x in example))
        self.graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self.warm_up(inputs)
        # The fused optimizer counts steps on the device anyway, and warns if told this earlier.
        self.optimizer.param_groups[0]["capturable"] = True
        with torch.cuda.graph(self.graph, stream=stream):
            loss = self.step(inputs)
        torch.cuda.current_stream().wait_stream(stream)

        def replay(batch: Batch) -> Tensor:
            for target, source in zip(inputs, batch, strict=True):
                target.copy_(source)
            self.graph.replay()
            return loss.clone()

        return replay


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a small Llama on packed sequences.")
    parser.add_argument("--mode", choices=MODES, default="eager", help="default: eager")
    parser.add_argument("--steps", type=int, default=60, help="default: 60")
    options = parser.parse_args()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if options.steps < 1:
        parser.error(f"--steps is {options.steps}; it must be at least 1")
    if options.mode == "graph" and device.type != "cuda":
        parser.error("--mode graph needs a GPU, and torch sees none")

    config = Config() if device.type == "cuda" else TINY
    batches = make_batches(config, options.steps, device)
    trainer = Trainer(config, device, compiled=options.mode == "compile")
    step = trainer.captured_step(batches[0]) if options.mode == "graph" else trainer.step
    print(f"Knowing each sequence's topic would give a loss of {math.log(config.topic_words):.3f}.")
    for number, batch in enumerate(batches, 1):
        loss = step(batch)
        if number % 10 == 0 or number in (1, options.steps):
            sequences = batch.cu_seqlens.diff().count_nonzero()
            print(f"step {number:3}: {sequences:2} sequences, loss {loss:.3f}")


if __name__ == "__main__":
    main()
