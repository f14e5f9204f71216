import torch

from kernelcut import merge_attn_states


def random_state(device, tokens=5, heads=3, head_dim=16, dtype=torch.bfloat16):
    """An output, and an LSE as [heads, tokens]."""
    out = torch.randn(tokens, heads, head_dim).to(device, dtype)
    return out, (3 * torch.randn(heads, tokens)).to(device)


def merged(prefix, suffix, **options):
    out, lse = (torch.full_like(tensor, torch.nan) for tensor in prefix)
    assert merge_attn_states(out, *prefix, *suffix, lse, **options) is None
    return out, lse
