"""Causal attention over three sequences packed into one buffer."""

import torch

import dualpath

device = "cuda" if torch.cuda.is_available() else "cpu"
cu_seqlens = torch.tensor([0, 200, 350, 397], device=device)
q = torch.randn(397, 8, 128, dtype=torch.bfloat16, device=device)
k, v = torch.randn(2, 397, 2, 128, dtype=torch.bfloat16, device=device)

out = dualpath.varlen_attention(q, k, v, cu_seqlens_q=cu_seqlens, causal=True)
print("output:", tuple(out.shape), out.dtype)
print(dualpath.explain(dualpath.varlen_attention, q, k, v, cu_seqlens_q=cu_seqlens, causal=True))
