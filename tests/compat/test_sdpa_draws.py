"""Seeded calls of scaled_dot_product_attention give torch's values, dtype and layout."""

import random
from contextlib import nullcontext

import pytest
import torch

from kernelcut.compat import scaled_dot_product_attention

torchs = torch.nn.functional.scaled_dot_product_attention


def stored(rng, values):
    """The same values under other strides."""
    kind = rng.choice(["dense", "dense", "token-major", "token-major", "any order", "gaps"])
    order = list(range(values.dim()))
    if kind == "token-major" and values.dim() > 2:
        order[-3:-1] = order[-2], order[-3]
    if kind == "any order":
        rng.shuffle(order)
    if kind == "gaps":
        return torch.cat([values, values], -1)[..., : values.shape[-1]]
    return values.permute(order).contiguous().movedim(list(range(len(order))), order)


def draw_call(rng, dtypes, device):
    batch = rng.choice([(), (1,), (1,), (3,), (3,), (3,), (2, 2)])
    heads, group = rng.choice([(1, 1), (3, 1), (3, 1), (4, 2), (4, 4)])
    queries = rng.choice([1, 2, 12, 35])
    keys = rng.choice([1, 9, 70, queries, queries])
    dim = rng.choice([64, 64, 128, 20])
    kv_batch = (1,) * len(batch) if rng.random() < 0.15 else batch
    shapes = (
        (*batch, heads, queries, dim),
        (*kv_batch, heads // group, keys, dim),
        (*kv_batch, heads // group, keys, dim if rng.random() < 0.85 else 16),
    )
    call = {
        name: stored(rng, torch.randn(shape, device=device).to(dtype))
        for name, shape, dtype in zip(("query", "key", "value"), shapes, dtypes, strict=True)
    }
    call["enable_gqa"] = 1 < group < heads or rng.random() < 0.5
    call["scale"] = rng.choice([None, 0.05])
    masking = rng.choice(["none", "causal", "boolean", "additive"])
    if masking in ("none", "causal"):
        return call | {"is_causal": masking == "causal"}
    sizes = [rng.choice([1, size]) for size in (*batch, heads, queries)]
    seen = torch.rand(*sizes[rng.choice([0, 0, len(sizes) - 1]) :], keys, device=device) < 0.7
    bias = torch.randn_like(seen, dtype=dtypes[0]).masked_fill(~seen, -torch.inf)
    return call | {"attn_mask": stored(rng, seen if masking == "boolean" else bias)}


def exact(call, dtype):
    def widened(value):
        is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
        return value.to(dtype).double() if is_float else value

    return torchs(**{name: widened(value) for name, value in call.items()})


def layout(tensor):
    return [step for step, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]


@pytest.mark.parametrize("autocast", [False, True], ids=["", "autocast"])
@pytest.mark.parametrize("seed", range(4))
def test_draws(device, implementation, seed, autocast):
    rng = random.Random(seed)
    choices = [torch.bfloat16, torch.float16, *([torch.float32] * (implementation == "cpu"))]
    for draw in range(60):
        dtypes = [rng.choice(choices)] * 3
        if autocast:
            dtypes = rng.choices([torch.float32, torch.bfloat16], k=3)
        call = draw_call(rng, dtypes, device)
        kind = torch.device(device).type
        with torch.autocast(kind, torch.bfloat16) if autocast else nullcontext():
            got, theirs = scaled_dot_product_attention(**call), torchs(**call)
        assert (got.shape, got.dtype) == (theirs.shape, theirs.dtype), draw
        if device == "cpu":  # on a GPU, each of torch's kernels has a layout of its own
            assert layout(got) == layout(theirs), draw
        step = max(4 * torch.finfo(got.dtype).eps, 1e-5)
        torch.testing.assert_close(got.double(), exact(call, got.dtype), atol=step, rtol=step)


@pytest.mark.parametrize("shape", [(4, 1, 1, 512), (1, 2, 512, 512), (4, 2, 512, 512)], ids=str)
def test_a_mask_is_not_copied(shape):
    q, k, v = torch.randn(3, 4, 2, 512, 64).bfloat16()
    mask = torch.rand(shape) < 0.9
    with torch.profiler.profile(profile_memory=True) as profile:
        scaled_dot_product_attention(q, k, v, mask)
    assert max(event.cpu_memory_usage for event in profile.events()) == q.nbytes
