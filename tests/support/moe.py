"""Expert layers on random values, and an FP64 oracle that shares no code with the package.

`Layer.of(...).check()` tests a forward pass, and `.check_gradients()` both passes.
"""

import dataclasses
import math

import torch

import dualpath
from dualpath import BlockFP8, dispatch
from dualpath.runtime import registry
from tests.support import DEVICE
from tests.support.gemm import encoded
from tests.support.quantize import exact_function

DIFFERENTIABLE = ("x", "up", "down", "expert_weights", "up_bias", "down_bias")
GPT_OSS = {"activation": "clamped_swiglu", "interleave": 1, "limit": 3.0, "biases": torch.bfloat16}
ROUTINGS = ("uniform", "mixed", "skewed", "one", "none")


def routing(kind, tokens, top_k, experts):
    """The ids. "mixed" has an empty expert, repeated ids, and ids of no expert on either side."""
    shape = tokens, top_k
    if kind == "uniform":
        ids = torch.rand(tokens, experts).argsort(1)[:, torch.arange(top_k) % max(experts, 1)]
    elif kind == "mixed":
        ids = torch.randint(-1, experts, shape)
        ids[ids == 1] = experts
        ids[::5, 0] = ids[::5, -1].clone()
        ids[:1, :1] = 0
    elif kind == "skewed":
        ids = (torch.rand(shape) ** 4 * experts).long()
    else:
        ids = torch.full(shape, {"one": experts - 1, "none": experts}[kind])
    return ids.to(DEVICE)


def _normal(*shape):
    return torch.randn(shape, device=DEVICE)


def _matrices(kind, shape, dtype):
    """(the argument, its exact values). `kind` is a format, or the contiguous axis of (N, K)."""
    if not isinstance(kind, str):
        weights, exact = encoded(kind, shape)
        return weights, (exact.to(dtype) if isinstance(kind, BlockFP8) else exact).double()
    weights = (_normal(*shape) / shape[2] ** 0.5).to(dtype)
    return (weights if kind == "rows" else weights.mT.contiguous().mT), None


@dataclasses.dataclass
class Layer:
    given: dict  # These are the tensors that `moe` takes, which a test may replace.
    options: dict
    decoded: dict  # These are the exact values of quantized weights.

    @staticmethod
    def of(
        tokens=50,
        top_k=2,
        experts=4,
        hidden=96,
        inner=64,
        weights="rows",
        dtype=torch.bfloat16,
        biases=None,
        ids="mixed",
        id_dtype=torch.int64,
        weight_dtype=torch.float32,
        **options,
    ):
        """`weights` is a format, "rows" or "columns", or a pair of those for `up` and `down`.

        `biases` is their dtype. `ids` is one of `ROUTINGS`, or a tensor.
        """
        given, decoded = {}, {}
        kinds = weights if type(weights) is tuple else (weights, weights)
        shapes = {"up": (experts, 2 * inner, hidden), "down": (experts, hidden, inner)}
        for kind, (name, shape) in zip(kinds, shapes.items(), strict=True):
            given[name], exact = _matrices(kind, shape, dtype)
            decoded |= {} if exact is None else {name: exact}
            given |= {f"{name}_bias": _normal(*shape[:2]).to(biases)} if biases else {}
        # Preactivations of about 2 reach every bend of the activations.
        gain = decoded["up"].square().sum(2).mean().sqrt() if "up" in decoded else 1
        given["x"] = (2 * _normal(tokens, hidden) / gain).to(dtype)
        given["expert_ids"] = torch.empty(tokens, top_k, dtype=id_dtype, device=DEVICE)
        given["expert_weights"] = torch.empty(tokens, top_k, dtype=weight_dtype, device=DEVICE)
        return Layer(given, options, decoded).reroute(ids)

    @property
    def experts(self):
        return self.decoded.get("up", self.given["up"]).shape[0]

    def reroute(self, ids):
        """Rewrites the routing in place. An id of no expert gets a weight of NaN."""
        shape = self.given["expert_ids"].shape
        ids = routing(ids, *shape, self.experts) if isinstance(ids, str) else ids
        weights = torch.rand(shape, device=DEVICE) * 0.75 + 0.25
        self.given["expert_ids"].copy_(ids)
        self.given["expert_weights"].copy_(weights.where(self._is_real(), math.nan))
        return self

    def _is_real(self):
        return (self.given["expert_ids"] >= 0) & (self.given["expert_ids"] < self.experts)

    def run(self, **changes):
        return dualpath.moe(**self.given | self.options | changes)

    def exact(self):
        """The floating-point arguments, in FP64."""
        present = [name for name in DIFFERENTIABLE if name in self.given]
        return {x: self.decoded.get(x, self.given[x]).detach().double() for x in present}

    def terms(self, exact):
        """Each choice's result before its weight, as (T, K, H). Autograd can go through it."""
        ids, x, options = self.given["expert_ids"], exact["x"], dict(self.options)
        kind, run = options.pop("activation", "swiglu"), options.pop("interleave", None)
        terms = x.new_zeros(*ids.shape, x.shape[1])
        for expert in ids[self._is_real()].unique().tolist():
            token, choice = (ids == expert).nonzero(as_tuple=True)
            sums = x[token] @ exact["up"][expert].T
            sums = sums + exact["up_bias"][expert] if "up_bias" in exact else sums
            # The activation sees rounded values, which decides the side of a clamp they are on.
            sums = sums + (sums.to(self.given["x"].dtype) - sums).detach()
            gate, linear = sums.unflatten(1, (-1, 2, run or sums.shape[1] // 2)).unbind(2)
            y = exact_function(kind, gate, linear, **options).flatten(1) @ exact["down"][expert].T
            y = y + exact["down_bias"][expert] if "down_bias" in exact else y
            terms.index_put_((token, choice), y)
        return terms

    def _combined(self, exact, terms):
        return (exact["expert_weights"].where(self._is_real(), 0)[..., None] * terms).sum(1)

    def oracle(self):
        exact = self.exact()
        return self._combined(exact, self.terms(exact))

    def verify(self, out):
        assert out.dtype == self.given["x"].dtype
        assert_near(out, self.oracle(), out.dtype, "out")

    def check(self):
        out = self.run()
        self.verify(out)
        return out

    def upstream(self):
        return _normal(*self.given["x"].shape).to(self.given["x"].dtype)

    def leaves(self, names=DIFFERENTIABLE):
        plain = [name for name in names if torch.is_tensor(self.given.get(name))]
        return {name: self.given[name].detach().requires_grad_() for name in plain}

    def gradients(self, dout, names=DIFFERENTIABLE):
        """(the result, the gradients of those `names` that are plain tensors)."""
        leaves = self.leaves(names)
        out = self.run(**leaves)
        found = torch.autograd.grad(out, list(leaves.values()), dout)
        return out.detach(), dict(zip(leaves, found, strict=True))

    def verify_gradients(self, gradients, dout):
        exact = {name: x.requires_grad_(name in gradients) for name, x in self.exact().items()}
        terms, leaves = self.terms(exact), [exact[name] for name in gradients]
        # The last sum keeps a layer with no real choice in the graph.
        loss = (self._combined(exact, terms) * dout).sum() + sum(x[:0].sum() for x in leaves)
        for name, truth in zip(gradients, torch.autograd.grad(loss, leaves), strict=True):
            ours = gradients[name]
            assert ours.dtype == self.given[name].dtype, name
            size = (terms.detach() * dout[:, None]).norm(dim=2) if "weights" in name else None
            assert_near(ours, truth, dout.dtype, f"the gradient of {name}", size)

    def check_gradients(self, names=DIFFERENTIABLE):
        dout = self.upstream()
        out, gradients = self.gradients(dout, names)
        self.verify(out)
        self.verify_gradients(gradients, dout)
        return gradients


def assert_near(ours, exact, dtype, name, size=None):
    """Allows for a few roundings to `dtype` on the way, each of which costs about 0.2 `eps`.

    `size` is each element's typical size, by default that of its row or else of its matrix. Where
    it is 0, as for a token or an expert with no rows, the result must be exactly 0.
    """
    assert ours.shape == exact.shape, name
    eps, error = max(torch.finfo(x).eps for x in (dtype, ours.dtype)), (ours - exact).abs()
    if size is None:
        size = exact.square().mean(-1, keepdim=True)
        size = (size.maximum(size.mean(1, keepdim=True)) if exact.ndim == 3 else size).sqrt()
    wrong = ~(error <= eps * (2 * exact.abs() + 4 * size))
    assert not wrong.any(), (
        f"{wrong.sum()} of {wrong.numel()} elements of {name} are wrong, the first at "
        f"{wrong.nonzero()[0].tolist()}: {ours[wrong][0]} against {exact[wrong][0]}"
    )
    whole = max(exact.norm(), size.expand_as(exact).norm())
    assert error.norm() <= eps * whole, f"{name} is off by {error.norm() / whole:.2g} of its norm"


def call_of(name, **options):
    """The prepared call of the op `name`, on `Layer.of(**options)`."""
    layer = Layer.of(**options)
    given = layer.given | layer.options
    if name == "moe_backward":
        rows, width = given["expert_ids"].numel(), given["up"].shape[1]
        given |= {"dout": given["x"], "preactivation": given["x"].new_zeros(rows, width)}
    return dispatch.prepare(registry.find(name), **given)
