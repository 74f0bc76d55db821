"""What most tests use, and attention's inputs and oracle, which shares no code with the package."""

import contextlib
import dataclasses
import itertools
import math
import os
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import dualpath
from dualpath.formats import FP8_DTYPES
from dualpath.runtime import plans, records, registry, torch_private
from tests.support.philox import dropout_mask

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if HAS_GPU else torch.device("cpu")
ROOT = Path(__file__).parents[2]
DTYPES = [torch.bfloat16, torch.float16]
ALLOCATORS = [
    (torch.Tensor, "new_empty"),
    (torch.Tensor, "new_empty_strided"),
    (torch_private, "empty_strided_cuda"),
    (torch_private, "empty_strided_cpu"),
]
TUNED_HEAD_DIMS = [(64, 64), (128, 128), (192, 128), (256, 256)]


def on_gpu(*values):
    """A case that would take the interpreter too long."""
    return pytest.param(*values, marks=pytest.mark.gpu)


def slow_on_cpu(*values):
    """A case that the interpreter takes only when asked."""
    return pytest.param(*values, marks=[pytest.mark.exhaustive] * (not HAS_GPU))


def slow_on_gpu(*values):
    """A case that compiles for a minute or more on a GPU."""
    return pytest.param(*values, marks=[pytest.mark.exhaustive] * HAS_GPU)


def ints(values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def prefix(lengths, base=0, dtype=torch.int32):
    return ints(list(itertools.accumulate(lengths, initial=base)), dtype)


def back_to_back(lengths):
    return list(zip(itertools.accumulate(lengths, initial=0), lengths, strict=False))


def live_rows(spans, rows):
    live = torch.zeros(rows, dtype=torch.bool)
    for start, length in spans:
        live[start : start + length] = True
    return live.to(DEVICE)


def operand(spans, heads, size, dtype, rows=None):
    """Random in `spans`, and NaN everywhere else."""
    rows = max((start + length for start, length in spans), default=0) if rows is None else rows
    values = torch.randn(rows, heads, size, device=DEVICE).to(dtype)
    return values.masked_fill(~live_rows(spans, rows)[:, None, None], math.nan)


@dataclasses.dataclass
class Batch:
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    q_spans: list
    k_spans: list

    @staticmethod
    def at(q_spans, k_spans, heads=(4, 2), dims=(64, 64), dtype=torch.bfloat16, rows=(None, None)):
        q = operand(q_spans, heads[0], dims[0], dtype, rows[0])
        k, v = (operand(k_spans, heads[1], size, dtype, rows[1]) for size in dims)
        return Batch(q, k, v, q_spans, k_spans)

    @staticmethod
    def of(q_lengths, k_lengths=None, **options):
        return Batch.at(back_to_back(q_lengths), back_to_back(k_lengths or q_lengths), **options)

    @property
    def qkv(self):
        return self.q, self.k, self.v

    @property
    def prefixes(self):
        return {
            "cu_seqlens_q": prefix([length for _, length in self.q_spans]),
            "cu_seqlens_k": prefix([length for _, length in self.k_spans]),
        }

    def run(self, lengths=None, **options):
        lengths = self.prefixes if lengths is None else lengths
        return dualpath.varlen_attention(*self.qkv, **lengths, return_lse=True, **options)

    def oracle(self, dtype=torch.float64, **options):
        out = torch.zeros(*self.q.shape[:2], self.v.shape[2], dtype=dtype, device=DEVICE)
        lse = torch.full(self.q.shape[1::-1], -math.inf, dtype=dtype, device=DEVICE)
        spans = zip(self.q_spans, self.k_spans, strict=True)
        for sequence, ((q_start, queries), (k_start, keys)) in enumerate(spans):
            rows, key_rows = slice(q_start, q_start + queries), slice(k_start, k_start + keys)
            q, k, v = self.q[rows], self.k[key_rows], self.v[key_rows]
            operands = (x.to(dtype) for x in (q, k, v))
            out[rows], lse[:, rows] = _sequence(*operands, sequence, rows, **options)
        return out, lse

    def verify(self, result, **options):
        """Error against FP64 must be within twice that of PyTorch in the input's precision."""
        exact, plain = self.oracle(**options), self.oracle(self.q.dtype, **options)
        assert (result[0].dtype, result[1].dtype) == (self.q.dtype, torch.float32)
        for ours, theirs, truth in zip(result, plain, exact, strict=True):
            assert ours.shape == truth.shape
            assert largest_error(ours, truth) <= 2 * largest_error(theirs, truth)
        # Our LSE is FP32, so it has to be far better than that.
        torch.testing.assert_close(result[1].double(), exact[1], atol=1e-3, rtol=1e-5)

    def gradients(self, upstream, lengths=None, **options):
        """Of q, k, v and any sinks. `upstream` is (dout, dlse), either of which may be None."""
        return self._differentiate(lambda b, **o: b.run(lengths, **o), upstream, None, options)

    def _differentiate(self, function, upstream, dtype, options):
        def leaf(x):
            return x.detach().to(dtype or x.dtype).requires_grad_()

        leaves = [leaf(x) for x in self.qkv]
        if options.get("sinks") is not None:
            leaves.append(leaf(options["sinks"]))
            options = options | {"sinks": leaves[-1]}
        results = function(Batch(*leaves[:3], self.q_spans, self.k_spans), **options)
        used = [
            (y, dy.to(y.dtype)) for y, dy in zip(results, upstream, strict=True) if dy is not None
        ]
        outputs, cotangents = zip(*used, strict=True)
        return torch.autograd.grad(outputs, leaves, cotangents, materialize_grads=True)

    def upstream(self, with_lse=False):
        """Random, and NaN in rows of no sequence."""
        rows, heads = self.q.shape[:2]
        dout = operand(self.q_spans, heads, self.v.shape[2], self.q.dtype, rows)
        dlse = operand(self.q_spans, heads, 1, torch.float32, rows)[..., 0].T
        return dout, dlse if with_lse else None

    def verify_gradients(self, gradients, upstream, **options):
        """As `verify`, with half a step on top: PyTorch's error can be 0 by luck."""
        exact, plain = (
            self._differentiate(lambda b, d=dtype, **o: b.oracle(d, **o), upstream, dtype, options)
            for dtype in (torch.float64, self.q.dtype)
        )
        half_step = torch.finfo(self.q.dtype).eps / 2
        for ours, theirs, truth in zip(gradients, plain, exact, strict=True):
            assert ours.shape == truth.shape
            size = max(largest_error(truth, 0 * truth), half_step)
            assert largest_error(ours, truth) <= 2 * largest_error(theirs, truth) + half_step * size

    def check_gradients(self, lengths=None, with_lse=False, deterministic=False, **options):
        upstream = self.upstream(with_lse)
        gradients = self.gradients(upstream, lengths, deterministic=deterministic, **options)
        self.verify_gradients(gradients, upstream, **options)
        return gradients

    def check_backward(self, deterministic=False, **options):
        """Runs the backward op alone, on the reference's forward results."""
        with dualpath.force("reference"):
            results = self.run(**options)
        dout, dlse = upstream = self.upstream(with_lse=True)
        given = self.prefixes | options | {"deterministic": deterministic, "dlse": dlse}
        gradients = dualpath.varlen_attention_backward(dout, *self.qkv, *results, **given)
        gradients = [x for x in gradients if x is not None]
        self.verify_gradients(gradients, upstream, **options)
        return gradients

    def check(self, lengths=None, **options):
        result = self.run(lengths, **options)
        self.verify(result, **options)
        return result


def _sequence(
    q,
    k,
    v,
    sequence,
    rows,
    causal=False,
    align="bottom_right",
    window=(None, None),
    scale=None,
    softcap=None,
    sinks=None,
    key_ranges=None,
    alibi_slopes=None,
    dropout=0.0,
    rng_state=None,
):
    group = q.shape[1] // k.shape[1]
    q, k, v = (x.transpose(0, 1) for x in (q, *(x.repeat_interleave(group, 1) for x in (k, v))))
    logits = q @ k.mT * (1 / math.sqrt(q.shape[2]) if scale is None else scale)
    if softcap:
        logits = torch.tanh(logits / softcap) * softcap
    diagonal = k.shape[1] - q.shape[1] if align == "bottom_right" else 0
    seen = torch.ones(logits.shape[1:], dtype=torch.bool, device=DEVICE)
    seen = seen.tril(diagonal) if causal else seen
    seen = seen if window[0] is None else seen.triu(diagonal - window[0])
    seen = seen if window[1] is None else seen.tril(diagonal + window[1])
    queries, keys = (torch.arange(count, device=DEVICE) for count in seen.shape)
    if key_ranges is not None:
        seen &= (key_ranges[rows, :1] <= keys) & (keys < key_ranges[rows, 1:])
    if alibi_slopes is not None:  # In 16 bits, the bias's own rounding would excuse any error.
        slopes = alibi_slopes if alibi_slopes.ndim == 1 else alibi_slopes[sequence]
        slopes = slopes.to(torch.promote_types(q.dtype, torch.float32))
        logits = logits - slopes[:, None, None] * (keys - queries[:, None] - diagonal).abs()
    logits = logits.masked_fill(~seen, -math.inf)
    if sinks is not None:
        logits = torch.cat([logits, sinks.to(q.dtype)[:, None, None].expand(-1, q.shape[1], 1)], 2)
    weights = logits.softmax(2)[..., : k.shape[1]].masked_fill(~seen, 0)
    if dropout:
        kept = dropout_mask(rng_state.tolist(), dropout, sequence, *weights.shape)
        weights = weights * torch.from_numpy(kept).to(DEVICE) * (dropout < 1 and 1 / (1 - dropout))
    return (weights.to(v.dtype) @ v).transpose(0, 1), logits.logsumexp(2)


def largest_error(values, truth):
    errors = torch.where(values == truth, 0, (values.double() - truth).abs())
    return errors.max().item() if errors.numel() else 0


def assert_same(first, second):
    torch.testing.assert_close(first, second, atol=0, rtol=0)


def forget_plans(monkeypatch):
    """Plans hold the kernels and the GPU that they were made for. Undoing brings those back."""
    monkeypatch.setattr(plans, "_plans", {})


def replace_kernels(monkeypatch, op, kernels):
    monkeypatch.setattr(op, "kernels", kernels)
    forget_plans(monkeypatch)


def opcheck(name, path, /, *args, **kwargs):
    """Runs torch's checks on the torch op that a call of the public function becomes."""
    op = registry.find(name)
    record = op.prepare(op.bind(*args, **kwargs))
    function = getattr(torch.ops.dualpath, name if op.buffer(record) is None else f"{name}_out")
    values = (*op.schema.flatten(record), path, None)
    checks = ["test_autograd_registration", "test_faketensor"]
    # The other two checks compare tensors with `allclose`, which takes no FP8.
    tensors = records.tensors((record, op.allocate(op.lower(record)))).values()
    if all(x.dtype not in FP8_DTYPES for x in tensors):
        checks += ["test_schema", "test_aot_dispatch_dynamic"]
    results = torch.library.opcheck(function, values, test_utils=checks)
    assert results == dict.fromkeys(checks, "SUCCESS")


def plant(monkeypatch, path, damage):
    """Makes a path's kernel apply `damage` to its outputs."""

    def damaged(kernel):
        def run(arch, call, outputs):
            kernel.run(arch, call, outputs)
            damage(outputs)

        return dataclasses.replace(kernel, run=run)

    for op in registry.OPS.values():
        replace_kernels(monkeypatch, op, [damaged(k) if k.path == path else k for k in op.kernels])


def python(*arguments, before=(), check=True, **variables):
    """Runs a fresh interpreter that finds the package and the tests' helpers."""
    search = [str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(search)} | variables
    command = [*before, sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert not check or done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done


def run_ranks(module, ranks, folder):
    """Runs `python -m module RANK FOLDER` for each rank at once, with gloo on the loopback."""
    variables = {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1), "CUDA_VISIBLE_DEVICES": ""}
    with ThreadPoolExecutor(ranks) as pool:
        list(pool.map(lambda rank: python("-m", module, rank, folder, **variables), range(ranks)))


def capture(function, pool=None):
    function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=pool):
        result = function()
    return graph, result


@contextlib.contextmanager
def no_synchronisation():
    """Within the block, any call that waits for the GPU raises."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def sanitize(tool, family, path):
    if not shutil.which("compute-sanitizer"):
        pytest.skip("compute-sanitizer is not on the PATH")
    sanitizer = [
        "compute-sanitizer",
        "--tool",
        tool,
        "--report-api-errors",
        "no",
        "--error-exitcode",
        "9",
    ]
    # One allocation per tensor, or an overrun would land in the allocator's own block.
    variables = {"DUALPATH_FORCE": path, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    output = python(
        "-m", "tests.support.sanitized_calls", family, before=sanitizer, **variables
    ).stdout
    assert "SUMMARY: 0 " in output, output[-4000:]
