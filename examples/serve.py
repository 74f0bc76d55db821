"""Serves a small Llama with continuous batching, a paged cache and one CUDA graph.

    python examples/serve.py
    python examples/serve.py --random --requests 256

Each step packs one token of every running request, and as much of the waiting prompts as fits, into
buffers of a fixed size. Only their values change, so one graph serves every step. Without a GPU
the same step runs eagerly. Decoding is greedy.
"""

import argparse
import dataclasses
import random
import time
from collections import deque
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

import dualpath

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIZES = dict(  # These are that model's.
    vocab_size=49152, hidden_size=576, intermediate_size=1536, num_hidden_layers=30,
    num_attention_heads=9, num_key_value_heads=3, tie_word_embeddings=True,
)  # fmt: skip
QUESTIONS = [
    "What is the capital of France?",
    "Name three things that a sailor should check before leaving the harbour on a foggy morning.",
    "Why is the sky blue?",
    "Write one sentence about a cat who keeps a lighthouse.",
]
PAGE_SIZE = 16


@dataclasses.dataclass(eq=False)
class Request:
    prompt: list[int]
    most_new: int
    answer: list[int] = dataclasses.field(default_factory=list)
    pages: list[int] = dataclasses.field(default_factory=list)
    cached: int = 0

    @property
    def pages_needed(self) -> int:
        return -(-(len(self.prompt) + self.most_new) // PAGE_SIZE)

    def uncached(self, most: int) -> list[int]:
        return self.answer[-1:] or self.prompt[self.cached : self.cached + most]


class Limits(NamedTuple):
    tokens: int = 256  # In one step.
    requests: int = 64  # In one step.
    length: int = 1024  # Of a prompt and its answer.
    pages: int = 2048


class Batch(NamedTuple):
    """Views of one buffer, so that a step's inputs reach the GPU in one copy."""

    tokens: Tensor
    positions: Tensor
    slots: Tensor
    cu_seqlens: Tensor
    lengths: Tensor
    page_table: Tensor

    @staticmethod
    def allocate(limits: Limits, device: torch.device) -> tuple[Tensor, "Batch"]:
        requests, width = limits.requests, -(-limits.length // PAGE_SIZE)
        sizes = [*[limits.tokens] * 3, requests + 1, requests, requests * width]
        buffer = torch.zeros(sum(sizes), dtype=torch.int32, device=device)
        batch = Batch(*buffer.split(sizes))
        batch.slots.fill_(-1)
        return buffer, batch._replace(page_table=batch.page_table.view(requests, width))


class Server:
    def __init__(
        self, model: Any, limits: Limits, stop: Collection[int] = (), graph: bool = True
    ) -> None:
        config, device = model.config, model.device
        if config.model_type != "llama":
            raise ValueError(f"the model is a {config.model_type}; this example serves only Llama")
        if not 0 < limits.requests <= limits.tokens:
            raise ValueError("a step needs room for a request, and for a token of each request")
        self.model, self.limits, self.stop, self.steps = model, limits, stop, 0
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.free_pages = list(range(limits.pages))

        shape = limits.pages, PAGE_SIZE, config.num_key_value_heads, config.head_dim
        dtype = model.dtype if model.dtype.itemsize == 2 else torch.float16
        self.caches = torch.empty(config.num_hidden_layers, 2, *shape, dtype=dtype, device=device)
        positions = torch.arange(limits.length, device=device)[None]
        tables = model.model.rotary_emb(positions.float(), positions)
        self.cos, self.sin = (x[0, :, : config.head_dim // 2].contiguous() for x in tables)

        self.staged_buffer, self.staged = Batch.allocate(limits, torch.device("cpu"))
        self.buffer, self.batch = Batch.allocate(limits, device)
        self.graph = None
        self.on_gpu = device.type == "cuda"
        if self.on_gpu:
            self.forward(limits.tokens)  # This compiles the kernels, on a batch of no requests.
        if self.on_gpu and graph:
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph):
                self.chosen = self.forward(limits.tokens)

    def add(self, prompt: list[int], most_new: int) -> Request:
        request, length = Request(prompt, most_new), len(prompt) + most_new
        if not prompt or most_new < 1:
            raise ValueError("a request needs a prompt, and at least one new token")
        if length > self.limits.length or request.pages_needed > self.limits.pages:
            raise ValueError(f"a request of {length} tokens doesn't fit {self.limits}")
        self.waiting.append(request)
        return request

    def run(self) -> None:
        while self.waiting or self.running:
            self.step()

    def step(self) -> None:
        work = self.schedule()
        self.stage(work)
        self.buffer.copy_(self.staged_buffer)
        if self.graph is not None:
            self.graph.replay()
        elif self.on_gpu:
            self.chosen = self.forward(self.limits.tokens)
        else:  # A CPU would pay for every spare row.
            self.chosen = self.forward(sum(len(tokens) for _, tokens in work))
        self.steps += 1
        for (request, tokens), token in zip(work, self.chosen.tolist(), strict=False):
            request.cached += len(tokens)
            if request.cached >= len(request.prompt):
                request.answer.append(token)
                if token in self.stop or len(request.answer) == request.most_new:
                    self.running.remove(request)
                    self.free_pages += request.pages

    def schedule(self) -> list[tuple[Request, list[int]]]:
        """Requests run in their order of arrival, so decodes come before any unfinished prompt."""
        work: list[tuple[Request, list[int]]] = []
        room = self.limits.tokens
        while room and (len(work) < len(self.running) or self.admit()):
            request = self.running[len(work)]
            work.append((request, request.uncached(room)))
            room -= len(work[-1][1])
        return work

    def admit(self) -> bool:
        """A request gets all its pages at once, so none ever has to be evicted."""
        if not self.waiting or len(self.running) == self.limits.requests:
            return False
        if self.waiting[0].pages_needed > len(self.free_pages):
            return False
        request = self.waiting.popleft()
        request.pages = [self.free_pages.pop() for _ in range(request.pages_needed)]
        self.running.append(request)
        return True

    def stage(self, work: list[tuple[Request, list[int]]]) -> None:
        tokens, positions, slots, cu_seqlens, lengths, table = (x.numpy() for x in self.staged)
        start = 0
        for i, (request, new) in enumerate(work):
            rows, length = slice(start, start + len(new)), request.cached + len(new)
            tokens[rows], positions[rows] = new, range(request.cached, length)
            table[i, : len(request.pages)] = request.pages
            pages = table[i, positions[rows] // PAGE_SIZE]
            slots[rows] = pages * PAGE_SIZE + positions[rows] % PAGE_SIZE
            cu_seqlens[i + 1], lengths[i], start = rows.stop, length, rows.stop
        # Spare tokens have no slot, and spare requests have no tokens.
        slots[start:], cu_seqlens[len(work) + 1 :], lengths[len(work) :] = -1, start, 0

    @torch.no_grad()
    def forward(self, rows: int) -> Tensor:
        """The next token of each request, from the first `rows` rows of the batch."""
        model, batch = self.model.model, self.batch
        x = model.embed_tokens(batch.tokens[:rows])
        for layer, (k_cache, v_cache) in zip(model.layers, self.caches, strict=True):
            attention, normed = layer.self_attn, layer.input_layernorm(x)
            q, k, v = (
                project(normed).view(rows, -1, attention.head_dim).to(k_cache.dtype)
                for project in (attention.q_proj, attention.k_proj, attention.v_proj)
            )
            # One launch does the rotary embedding of q and k, and writes k and v to their pages.
            rotated, _ = dualpath.append_kv(
                k_cache, v_cache, k, v, batch.slots[:rows], q=q, cos=self.cos, sin=self.sin,
                positions=batch.positions[:rows],
            )  # fmt: skip
            assert rotated is not None
            out = dualpath.varlen_attention(
                rotated, k_cache, v_cache, cu_seqlens_q=batch.cu_seqlens, seqlens_k=batch.lengths,
                page_table=batch.page_table, causal=True,
            )  # fmt: skip
            x = x + attention.o_proj(out.flatten(1).to(x.dtype))
            x = x + layer.mlp(layer.post_attention_layernorm(x))
        last = x[(batch.cu_seqlens[1:] - 1).clamp(min=0)]
        chosen: Tensor = self.model.lm_head(model.norm(last)).argmax(-1)
        return chosen


def chat_prompts(tokenizer: Any, count: int) -> list[list[int]]:
    chats = [[{"role": "user", "content": QUESTIONS[i % len(QUESTIONS)]}] for i in range(count)]
    if tokenizer.chat_template is None:
        return [tokenizer(chat[0]["content"]).input_ids for chat in chats]
    encoded = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=True)
    return list(encoded["input_ids"])


def main(arguments: list[str] | None = None) -> None:
    on_gpu = torch.cuda.is_available()
    requests, new = (256, 128) if on_gpu else (4, 16)
    parser = argparse.ArgumentParser(description="Serves a small Llama with continuous batching.")
    parser.add_argument("--model", default=MODEL, help=f"a Llama on the hub; default: {MODEL}")
    parser.add_argument("--random", action="store_true", help="use random weights and prompts")
    parser.add_argument("--requests", type=int, default=requests, help=f"default: {requests}")
    parser.add_argument("--new-tokens", type=int, default=new, help=f"at most; default: {new}")
    parser.add_argument("--eager", action="store_true", help="capture no graph")
    options = parser.parse_args(arguments)
    if options.requests < 1 or options.new_tokens < 1:
        parser.error("--requests and --new-tokens must be at least 1")

    device, dtype = ("cuda", torch.bfloat16) if on_gpu else ("cpu", torch.float32)
    tokenizer, stop, rng = None, [], random.Random(0)
    if options.random:
        torch.manual_seed(0)
        with torch.device(device):
            model = AutoModelForCausalLM.from_config(LlamaConfig(**SIZES), dtype=dtype)
        vocabulary = range(model.config.vocab_size)
        prompts = [rng.choices(vocabulary, k=rng.randint(8, 256)) for _ in range(options.requests)]
    else:
        model = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype).to(device)
        tokenizer = AutoTokenizer.from_pretrained(options.model)
        prompts, stop = chat_prompts(tokenizer, options.requests), [tokenizer.eos_token_id]

    length, at_once = max(map(len, prompts)) + options.new_tokens, min(len(prompts), 64)
    limits = Limits(requests=at_once, length=length, pages=at_once * -(-length // PAGE_SIZE))
    server = Server(model.eval(), limits, stop, graph=not options.eager)
    served = [server.add(prompt, options.new_tokens) for prompt in prompts]
    started = time.perf_counter()
    server.run()
    seconds = time.perf_counter() - started

    if tokenizer is not None:
        for question, request in zip(QUESTIONS, served, strict=False):
            print(f"{question}\n  {tokenizer.decode(request.answer, skip_special_tokens=True)!r}")
    read, written = sum(map(len, prompts)), sum(len(request.answer) for request in served)
    print(
        f"{len(served)} requests, {read} prompt tokens and {written} new tokens in {server.steps} "
        f"{'replays of one graph' if server.graph else 'eager steps'} and {seconds:.2f} s: "
        f"{written / seconds:.0f} new tokens a second, or {(read + written) / seconds:.0f} in all"
    )


if __name__ == "__main__":
    main()
