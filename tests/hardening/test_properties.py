"""Seeded random attention calls over what is built. A test's id holds its seed."""

import random

import pytest
import torch

import kernelcut
from kernelcut._ops.attention.verify.calls import Scenario, make_call, run_and_compare

SEEDS = range(60)
# Around the sizes of tiles and pages, and the change from decode to prefill.
EDGES = [0, 1, 2, 7, 8, 9, 15, 16, 17, 31, 33, 63, 64, 65, 127, 128, 129, 191, 257]


def random_call(seed, implementation, device, **fixed):
    """The call, and a description of it."""
    rng = random.Random(seed)
    kernels = [
        kernel
        for kernel in kernelcut.manifest()["kernels"]
        if kernel["implementation"] == implementation and kernel["op"] in ("prefill", "decode")
    ]
    if not kernels:
        pytest.skip("no attention kernel is built")
    kernel = rng.choice(kernels)
    point = {name: kernel[name] for name in ("op", "q", "kv", "o")}
    smaller = tuple(dim - 8 * rng.randrange(3) for dim in kernel["head_dim"])
    served = kernelcut.supports(**point, head_dim=smaller, device=device)
    head_dim = smaller if served else tuple(kernel["head_dim"])

    def length(most):
        return rng.choice([rng.randint(0, most), rng.choice([n for n in EDGES if n <= most])])

    def sometimes():
        return rng.random() < 0.3

    fewest, most = (1, 8) if kernel["op"] == "decode" else (9, 140)
    queries = [max(fewest, length(most)), *(length(most) for _ in range(rng.randrange(5)))]
    rng.shuffle(queries)
    kv_heads = rng.choice([1, 2, 3])
    features = {
        "lengths": tuple((count, length(rng.choice([40, 700]))) for count in queries),
        "heads": (kv_heads * rng.choice([1, 2, 3, 5, 8, 17]), kv_heads),
        "layout": rng.choice(["packed", "padded", 1, 3, 16, 48, 64, 256]),
        "causal": rng.random() < 0.5,
        "window": (length(300) - 1, length(40) - 1) if sometimes() else None,
        "softcap": rng.choice([0.0, 0.0, 1.5, 30.0]),
        "scale": rng.choice([None, None, 0.0, 0.02, -0.1]),
        "lse_base": rng.choice("e2"),
        "num_splits": rng.choice([0, 0, 1, 2, 7, 300]),
        **{name: sometimes() for name in ("alibi", "sinks", "gaps", "ramp")},
    }
    scenario = Scenario(**features | fixed)
    dtypes = (kernel["q"], kernel["kv"], kernel["o"])
    call = make_call(scenario, dtypes, head_dim, device, seed)
    return call, f"{dtypes} head dim {head_dim}, {scenario}"


def results(call):
    """The rows of out and of the LSE that belong to a sequence, both by row."""
    out, lse = kernelcut.flash_attn_varlen_func(**call)
    rows = slice(*call["cu_seqlens_q"][[0, -1]].tolist())
    return out[rows].clone(), lse.T[rows].clone()


def stored_otherwise(tensor, rng):
    """The same values, with the leading dims in any order and gaps in every dim."""
    order = [*rng.sample(range(tensor.dim() - 1), tensor.dim() - 1), tensor.dim() - 1]
    gaps = [*(rng.randrange(3) for _ in order[:-1]), 16 * rng.randrange(3)]
    whole = tensor.new_empty(
        [tensor.shape[dim] + gap for dim, gap in zip(order, gaps, strict=True)]
    )
    whole.view(torch.uint8).fill_(0xFF)  # NaN
    part = whole[tuple(slice(gap, None) for gap in gaps)]
    return part.movedim(tuple(range(tensor.dim())), order).copy_(tensor)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_call_agrees_with_float64_and_writes_only_its_rows(implementation, device, seed):
    call, description = random_call(seed, implementation, device)
    assert not run_and_compare(call), description


@pytest.mark.parametrize("seed", SEEDS[:30])
def test_strides_change_no_bit(implementation, device, seed):
    call, description = random_call(1000 + seed, implementation, device)
    rng = random.Random(seed)
    # An NVFP4 page is one run of values and then scales, which has no other strides.
    names = ("q", "out") if call["k"].dtype == torch.uint8 else ("q", "k", "v", "out")
    moved = {name: stored_otherwise(call[name], rng) for name in names}
    torch.testing.assert_close(
        results(call | moved), results(call), rtol=0, atol=0, msg=description
    )


@pytest.mark.parametrize("seed", SEEDS[:30])
def test_with_one_split_a_sequence_alone_gives_the_same_bits(implementation, device, seed):
    call, description = random_call(2000 + seed, implementation, device, num_splits=1, layout=16)
    together = results(call)
    first, last = call["cu_seqlens_q"][-2:].tolist()
    by_sequence = ("seqused_k", "block_table", "alibi_slopes", *(f"{n}_descale" for n in "qkv"))
    alone = call | {name: call[name][-1:] for name in by_sequence if name in call}
    alone["cu_seqlens_q"] = call["cu_seqlens_q"][-2:]
    wanted = tuple(each[first:last] for each in together)
    torch.testing.assert_close(results(alone), wanted, rtol=0, atol=0, msg=description)
