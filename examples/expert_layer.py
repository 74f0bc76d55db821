"""A mixture-of-experts layer in one CUDA graph, replayed while the routing changes.

    python examples/expert_layer.py

`dualpath.moe` sorts the routing on the device, and decodes the MXFP4 weights as it multiplies by
them. Nothing reads the routing on the host. Without a GPU it runs eagerly.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

import dualpath

EXPERTS, CHOSEN, HIDDEN, INNER, TOKENS = 8, 2, 256, 384, 200


class Experts(NamedTuple):
    up: dualpath.QuantizedTensor  # (experts, 2 * inner, hidden)
    down: dualpath.QuantizedTensor  # (experts, hidden, inner)


def make_experts(device: torch.device) -> Experts:
    def weights(outputs: int, inputs: int) -> dualpath.QuantizedTensor:
        values = torch.randn(EXPERTS, outputs, inputs, device=device) / inputs**0.5
        return dualpath.quantize(values.bfloat16(), dualpath.MXFP4())

    return Experts(weights(2 * INNER, HIDDEN), weights(HIDDEN, INNER))


def expert_layer(x: Tensor, logits: Tensor, experts: Experts) -> Tensor:
    """`logits` may name more experts than are here, as on one rank of several."""
    shares, choices = logits.softmax(1).topk(CHOSEN)
    return dualpath.moe(x, experts.up, experts.down, choices, shares, activation="swiglu")


def every_expert_on_every_token(x: Tensor, logits: Tensor, experts: Experts) -> Tensor:
    """The same layer in plain FP32, from the same weights."""
    up, down = (dualpath.dequantize(weights, torch.float32) for weights in experts)
    shares, choices = logits.softmax(1).topk(CHOSEN)
    routing = torch.zeros_like(logits).scatter_(1, choices, shares)[:, :EXPERTS]
    gate, linear = (x.float() @ up.mT).chunk(2, -1)
    results = (torch.nn.functional.silu(gate) * linear) @ down.mT
    return torch.einsum("te,eth->th", routing, results)


def replayable(layer: Callable[[], Tensor]) -> Callable[[], Tensor]:
    layer()  # This compiles the kernels.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = layer()

    def replay() -> Tensor:
        graph.replay()
        return out

    return replay


def main() -> list[float]:
    """Returns each step's error, relative to the size of the plain result."""
    torch.manual_seed(0)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    experts = make_experts(device)
    x = torch.zeros(TOKENS, HIDDEN, dtype=torch.bfloat16, device=device)
    logits = torch.zeros(TOKENS, EXPERTS + 2, device=device)

    def layer() -> Tensor:
        return expert_layer(x, logits, experts)

    step = replayable(layer) if device.type == "cuda" else layer
    errors = []
    for skew in (0.0, 1.0, 4.0):
        x.normal_()
        logits.normal_().add_(skew * torch.randperm(EXPERTS + 2, device=device) / 4)
        expected = every_expert_on_every_token(x, logits, experts)
        errors.append(((step() - expected).norm() / expected.norm()).item())
        rows = logits.topk(CHOSEN).indices.flatten().bincount(minlength=EXPERTS)[:EXPERTS]
        print(f"rows per expert {rows.tolist()}: relative error {errors[-1]:.3f}")
    return errors


if __name__ == "__main__":
    main()
