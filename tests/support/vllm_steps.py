"""Steps of a vLLM engine, laid out as vLLM lays them out, and run without it.

`tests/integrations/test_vllm.py` holds the calls that these make equal to those under vLLM itself.
"""

import dataclasses
import itertools
import types

import torch

from dualpath.integrations._vllm.attention import FP8_CACHES, Attention
from dualpath.integrations._vllm.latent import LatentAttention
from dualpath.integrations._vllm.step import LatentStep, Step
from tests.support import DEVICE, Batch, back_to_back, ints, largest_error

BLOCKS, BLOCK_SIZE, LAYERS = 40, 16, 2
# A captured step has this many tokens and requests, of which the last are padding.
TOKENS, REQUESTS, WIDTH = 96, 5, 8
DTYPE, SCALE, HEADS = torch.bfloat16, 0.09, 8
LATENT, ROPE, NOPE, VALUE = 512, 64, 128, 128
# Each step gives the new tokens of three requests: prompts, then chunks and decodes mixed.
STEPS = [(21, 70, 0), (1, 9, 70), (1, 1, 1)]


@dataclasses.dataclass(frozen=True)
class Case:
    layout: str = "LBNHC"  # These letters are vLLM's: layer, block, token, head and content.
    cache_dtype: str = "auto"
    heads: int = 2
    sizes: tuple[int, int] = (128, 128)
    window: int | None = None
    softcap: float | None = None
    sinks: bool = False
    alibi: bool = False
    scale_each_head: bool = False
    causal: bool = True


CASES = {
    "llama": Case(),
    "bloom": Case("BLHNC", heads=8, sizes=(64, 64), alibi=True),
    "gemma": Case("LHBNC", window=12, softcap=1.5, sizes=(192, 128)),
    "draft": Case("BLNHC", "fp8_e5m2", heads=1, window=12, causal=False),
    "gpt_oss": Case("LBHNC", "fp8", sizes=(64, 64), window=12, sinks=True, scale_each_head=True),
}
MLA = Case("LBHNC", heads=1, sizes=(LATENT, ROPE))


def normal(seed, *shape):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    return values.to(DEVICE, DTYPE)


def cache_of(case):
    """The second layer's `(blocks, heads, tokens, content)` view. Its bytes are all NaN."""
    sizes = dict(L=LAYERS, B=BLOCKS, H=case.heads, N=BLOCK_SIZE, C=sum(case.sizes))
    shape, is_fp8 = [sizes[axis] for axis in case.layout], case.cache_dtype in FP8_CACHES
    memory = torch.empty(shape, dtype=torch.uint8 if is_fp8 else DTYPE, device=DEVICE)
    memory.view(torch.uint8).fill_(0xFF)
    return memory.permute([case.layout.index(axis) for axis in "LBHNC"])[1]


def settings(case):
    """The layer's learned values, under the names that vLLM has for them."""
    scale = 0.5 ** torch.arange(1, 1 + case.heads, dtype=torch.float32, device=DEVICE)
    scale = scale if case.scale_each_head else scale[0]
    return types.SimpleNamespace(
        _k_scale=scale,
        _v_scale=scale / 4,
        sinks=torch.nn.Parameter(normal(9, HEADS), requires_grad=False) if case.sinks else None,
        alibi_slopes=[2.0**-i for i in range(1, HEADS + 1)] if case.alibi else None,
    )


class Buffers:
    """The model runner's persistent inputs, which `advance` rewrites for each step."""

    def __init__(self, widths):
        self.widths, self.projected = widths, normal(0, TOKENS, sum(widths))
        self.starts, self.lengths = ints([0] * (REQUESTS + 1)), ints([0] * REQUESTS)
        self.table, self.slots = ints([[0] * WIDTH] * REQUESTS), ints([-1] * TOKENS, torch.int64)
        order = 1 + torch.randperm(BLOCKS - 1, generator=torch.Generator().manual_seed(0))
        self.blocks = order[: 3 * WIDTH].view(3, WIDTH).tolist()  # Block 0 is vLLM's null block.
        self.history, self.queries = [self.projected[:0]] * 3, []

    def advance(self, counts):
        live, slots = [i for i, count in enumerate(counts) if count], []
        self.queries, spare = [counts[i] for i in live], REQUESTS - len(live)
        self.projected.copy_(normal(sum(map(len, self.history)) + 1, *self.projected.shape))
        self.projected[sum(counts) :] = torch.nan
        for i, (start, count) in zip(live, back_to_back(self.queries), strict=True):
            for place in range(len(self.history[i]), len(self.history[i]) + count):
                slots.append(self.blocks[i][place // BLOCK_SIZE] * BLOCK_SIZE + place % BLOCK_SIZE)
            self.history[i] = torch.cat([self.history[i], self.projected[start : start + count]])
        self.contexts = [self.history[i] for i in live]
        self.starts.copy_(ints(list(itertools.accumulate(self.queries + [0] * spare, initial=0))))
        self.lengths.copy_(ints([len(x) for x in self.contexts] + [0] * spare))
        self.table.copy_(ints([self.blocks[i] for i in live] + [[0] * WIDTH] * spare))
        self.slots.copy_(ints(slots + [-1] * (TOKENS - len(slots))))

    def operands(self):
        """Views of one projection's output, as models pass them."""
        return self.projected.split(self.widths, -1)

    def fields(self):
        return TOKENS, self.starts, self.lengths, self.table, self.slots

    def batch(self, q, k, v):
        return Batch(q, k, v, back_to_back(self.queries), back_to_back([*map(len, self.contexts)]))

    def all_tokens(self):
        return torch.cat(self.contexts).split(self.widths, -1)


class Replay:
    """What vLLM's `Attention` layer does with the backend."""

    def __init__(self, case):
        self.case, self.layer, self.cache = case, settings(case), cache_of(case)
        size, value_size = case.sizes
        self.buffers = Buffers([HEADS * size, case.heads * size, case.heads * value_size])
        with torch.device(DEVICE):
            self.impl = Attention(
                HEADS, size, SCALE, case.heads, self.layer.alibi_slopes, case.window,
                case.cache_dtype, case.softcap, "decoder", None, sinks=self.layer.sinks,
            )  # fmt: skip

    def heads(self, operands):
        counts = HEADS, self.case.heads, self.case.heads
        return [x.view(len(x), count, -1) for x, count in zip(operands, counts, strict=True)]

    def run(self):
        q, k, v = self.heads(self.buffers.operands())
        out = q.new_empty(TOKENS, HEADS, v.shape[-1])
        step = Step(*self.buffers.fields(), self.case.causal)
        self.impl.do_kv_cache_update(self.layer, k, v, self.cache, self.buffers.slots)
        return self.impl.forward(self.layer, q, k, v, self.cache, step, out).flatten(1)

    def verify(self, out):
        case, layer, buffers = self.case, self.layer, self.buffers
        q, (_, k, v) = self.heads(buffers.operands())[0], self.heads(buffers.all_tokens())
        if fp8 := FP8_CACHES.get(case.cache_dtype):
            scales = layer._k_scale.view(-1, 1), layer._v_scale.view(-1, 1)
            k, v = (
                ((x / s).to(fp8).float() * s).to(DTYPE) for x, s in zip((k, v), scales, strict=True)
            )
        slopes = layer.alibi_slopes and torch.tensor(layer.alibi_slopes, device=DEVICE)
        options = dict(
            scale=SCALE, causal=case.causal, window=(case.window and case.window - 1,) * 2,
            softcap=case.softcap, sinks=layer.sinks, alibi_slopes=slopes,
        )  # fmt: skip
        assert_accurate(out, buffers.batch(q, k, v), **options)


class LatentReplay:
    """What vLLM's `MLAAttention` layer does with the backend, in a captured step."""

    def __init__(self):
        self.cache = cache_of(MLA).squeeze(1)
        self.buffers = Buffers([HEADS * (NOPE + ROPE), LATENT, ROPE])
        self.weight = normal(7, HEADS * (NOPE + VALUE), LATENT) / LATENT**0.5
        self.impl = LatentAttention(
            HEADS, LATENT + ROPE, SCALE, kv_lora_rank=LATENT, qk_nope_head_dim=NOPE,
            qk_rope_head_dim=ROPE, v_head_dim=VALUE, kv_b_proj=None,
        )  # fmt: skip

    def operands(self):
        q, latent, k_rope = self.buffers.operands()
        # These two are the results of a projection and of a norm of their own.
        return q.contiguous().view(TOKENS, HEADS, -1), latent.contiguous(), k_rope[:, None]

    def absorbed(self):
        q_nope, q_rope = self.operands()[0].split([NOPE, ROPE], -1)
        up_k = self.weight.view(HEADS, -1, LATENT)[:, :NOPE]
        return torch.bmm(q_nope.transpose(0, 1), up_k).transpose(0, 1).contiguous(), q_rope

    def run(self):
        step = LatentStep(*self.buffers.fields(), num_decodes=REQUESTS, num_decode_tokens=TOKENS)
        self.impl.do_kv_cache_update(
            *self.operands()[1:], self.cache, step.slot_mapping, "auto", None
        )
        return self.impl.forward_mqa(self.absorbed(), self.cache, step, None)[0].flatten(1)

    def verify(self, out):
        _, latent, k_rope = self.buffers.all_tokens()
        q, k = torch.cat(self.absorbed(), -1), torch.cat([latent, k_rope], -1)
        batch = self.buffers.batch(q, k[:, None], latent[:, None])
        assert_accurate(out, batch, scale=SCALE, causal=True)


def assert_accurate(out, batch, **options):
    """Error against FP64 must be within twice that of PyTorch in BF16."""
    live = sum(length for _, length in batch.q_spans)
    exact, plain = (batch.oracle(x, **options)[0][:live].flatten(1) for x in (torch.float64, DTYPE))
    assert largest_error(out[:live], exact) <= 2 * largest_error(plain, exact)
