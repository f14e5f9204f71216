"""MLA at 576/512, at the sizes where the Hopper kernel's schedule changes its course."""

import math
import random

import pytest
import torch
from tensors import assert_identical

from kernelcut._ops.attention import reference as _reference
from kernelcut._ops.attention.verify.calls import Scenario, attend, make_call, run_and_compare

BF16 = ("bf16", "bf16", "bf16")
FP8_CACHE = ("bf16", "e4m3", "bf16")


def latent_call(device, lengths, heads=16, dtypes=BF16, **options):
    options = {"layout": 64, "latent": "view", **options}
    scenario = Scenario(tuple(lengths), heads=(heads, 1), **options)
    return make_call(scenario, dtypes, (576, 512), device)


def results(call):
    """Copies of the rows of out and of the LSE that belong to a sequence."""
    out, lse = attend(call)
    used = int(call["cu_seqlens_q"][-1])
    return out[:used].clone(), lse.T[:used].clone()


SCHEDULES = {
    "a block for each job": ([(1, 500)] * 60, 128),
    "a block for each part": ([(1, 2100)] * 5, 16),
    "one sequence over every block": ([(1, 20000)], 3),
    "cuts inside jobs": ([(1, 1 + i * 7919 % 2500) for i in range(150)], 16),
    "three columns": ([(3, 700), (6, 64), (0, 80), (3, 1)], 64),
    "row blocks with no common divisor": ([(1, 900), (2, 129), (5, 1300)], 71),
    "no keys at all": ([(1, 0), (2, 0)], 16),
}


@pytest.mark.parametrize("num_splits", [0, 1, 2])
@pytest.mark.parametrize(("lengths", "heads"), SCHEDULES.values(), ids=SCHEDULES)
def test_every_kind_of_schedule(gpu, lengths, heads, num_splits):
    assert not run_and_compare(latent_call(gpu, lengths, heads, causal=True, num_splits=num_splits))


@pytest.mark.parametrize("seed", range(12))
def test_random_calls(device, seed):
    rng = random.Random(seed)
    lengths = [(rng.randint(i == 0, 4), rng.randint(1, 400)) for i in range(rng.randint(1, 4))]
    masks = {"causal": True}, {"window": (70, 1)}, {"top_k": rng.randint(1, 200)}
    call = latent_call(
        device,
        lengths,
        heads=rng.choice([1, 16, 65]),
        dtypes=rng.choice([BF16, FP8_CACHE]),
        latent=rng.choice(["view", "q_v"]),
        layout=rng.choice(["packed", "padded", 1, 24, 48, 64]),
        sinks=rng.random() < 0.5,
        **masks[seed % 3],
    )
    assert not run_and_compare(call)


@pytest.mark.parametrize("top_k", [0, 1000])
def test_one_split_gives_a_sequence_the_same_bits_in_any_batch(device, top_k):
    call = latent_call(device, [(2, 1500), (1, 90), (3, 700)], top_k=top_k, num_splits=1)
    together = results(call)
    first = {name: call[name][:1] for name in ("seqused_k", "block_table")}
    alone = results({**call, **first, "cu_seqlens_q": call["cu_seqlens_q"][:2]})
    assert_identical(alone, tuple(rows[:2] for rows in together))


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("dim", [3, 300, 570])
def test_a_bad_newest_key_reaches_only_the_query_that_sees_it(device, value, dim):
    call = latent_call(device, [(4, 130)], layout="padded", causal=True)
    call["q"].abs_()
    clean, _ = results(call)
    call["k"][0, 129, 0, dim] = value
    out, _ = results(call)
    torch.testing.assert_close(out[:3], clean[:3], rtol=2**-6, atol=2**-9)
    assert not out[3].isfinite().any()


@pytest.mark.parametrize("gain", [2.0**-40, 2.0**40])
def test_bf16_queries_keep_their_range_over_an_fp8_cache(device, gain):
    call = latent_call(device, [(1, 200)], dtypes=FP8_CACHE, scale=0.04)
    usual = results(call)
    scaled = results({**call, "q": call["q"] * gain, "softmax_scale": 0.04 / gain})
    assert_identical(scaled, usual)


@pytest.mark.parametrize("name", ["k_descale", "v_descale"])
def test_either_term_of_a_score_may_have_a_descale_of_zero(device, name):
    call = latent_call(device, [(1, 200)], dtypes=FP8_CACHE, latent="q_v")
    call[name].zero_()
    assert not run_and_compare(call)


@pytest.mark.parametrize("top_k", [0, 300])
def test_a_graph_follows_lengths_that_change(gpu, top_k):
    if torch.device(gpu).type != "cuda":
        pytest.skip("needs CUDA graphs")
    call = latent_call(gpu, [(1, 3000)] * 6, top_k=top_k)
    attend(call)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out, lse = attend(call)
    call["seqused_k"].copy_(torch.tensor([2999, 0, 64, 1, 700, 65]))
    reference = _reference.attention
    if top_k:
        indices = call["indices"][:6]
        indices[indices >= call["seqused_k"][:, None]] = -1
        reference = _reference.sparse_attention
    graph.replay()
    assert not _reference.compare(reference(**call), out, lse)


@pytest.mark.parametrize("top_k", [0, 100])
def test_bad_metadata_of_one_sequence_leaves_the_others_alone(gpu, top_k):
    call = latent_call(gpu, [(1, 300)] * 3, top_k=top_k, num_splits=1)
    clean = results(call)
    call["seqused_k"][1] = 2**31 - 1
    call["block_table"][1, :2] = torch.tensor([-7, 2**31 - 1])
    if top_k:
        call["indices"][1, :2] = torch.tensor([-(2**31), 2**31 - 1])
    assert_identical([rows[::2] for rows in results(call)], [rows[::2] for rows in clean])
