"""FlashAttention's calls, worked out one sequence at a time on plain tensors."""

import torch
from tensors import ints

from kernelcut._ops.attention import reference

HEADS, KV_HEADS, DIM = 4, 2, 64


def normal(device, *shape, dtype=torch.bfloat16):
    return torch.randn(shape, device=device).to(dtype)


def assert_attends(out, lse, q, k, v, **options):
    """One sequence: ``q`` and ``out`` are [tokens, heads, dim], and ``lse`` [heads, tokens]."""
    offsets = {
        "cu_seqlens_q": ints([0, len(q)], q.device),
        "cu_seqlens_k": ints([0, len(k)], q.device),
    }
    wrong = reference.compare(reference.attention(q, k, v, **offsets, **options), out, lse)
    assert not wrong, "\n".join(map(str, wrong))
