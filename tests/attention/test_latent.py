"""Wide heads, and the two forms of MLA."""

import random

import pytest
import torch
from attention_helpers import assert_right, assert_rows_are, packed_call, random_call, rows, run
from tensors import assert_identical, ints

from kernelcut import flash_attn_varlen_func, supports

MLA = (576, 512)
LENGTHS = ((1, 300), (20, 70), (3, 129))
forms = pytest.mark.parametrize("form", ["view", "q_v"])
caches = pytest.mark.parametrize("kv", ["bf16", "e4m3"])


def latent_call(device, form="view", kv="bf16", lengths=LENGTHS, **options):
    options = {"heads": (16, 1), "layout": 64, "causal": True, **options}
    return random_call(device, lengths, ("bf16", kv, "bf16"), MLA, latent=form, **options)


def test_the_two_forms_are_one_call_with_one_default_scale(device):
    view = latent_call(device)
    assert_right(view | {"softmax_scale": 576**-0.5}, flash_attn_varlen_func(**view))
    assert_right(view, flash_attn_varlen_func(**latent_call(device, "q_v")))


def test_each_term_of_a_score_has_its_own_descale(device):
    """Scores are 64 * 0.25 * k + 512 * 2^-7 * v: 16 + 0 for the first key, and 0 + 4 * 4."""
    k, v = rows([1, 0], device, head_dim=64), rows([0, 4], device, head_dim=512)
    call = packed_call(
        rows([1], device, head_dim=64),
        *(x.to(torch.float8_e4m3fn) for x in (k, v)),
        q_v=rows([1], device, head_dim=512),
        softmax_scale=1.0,
        k_descale=torch.tensor(0.25, device=device),
        v_descale=torch.tensor(2.0**-7, device=device),
    )
    out, lse = run(call)
    assert_rows_are(out, [2 * 2.0**-7])
    assert_rows_are(lse, [16.693147])


@caches
def test_q_v_over_caches_that_lie_apart(device, kv):
    call = latent_call(device, "q_v", kv)
    assert_right(call | {name: call[name].contiguous() for name in ("q", "q_v", "k", "v")})


@pytest.mark.parametrize("head_dim", [(320, 256), (512, 256), (576, 64)])
def test_v_may_be_any_leading_part_of_k(device, head_dim):
    assert_right(random_call(device, LENGTHS, head_dim=head_dim, latent="view", layout=16))


def test_a_later_part_of_k_is_not_taken_for_its_start(device):
    call = latent_call(device)
    assert_right(call | {"v": call["k"][..., 64:]})


@forms
def test_a_cache_without_pages(device, form):
    call = latent_call(device, form, lengths=[(1, 0), (12, 0)])
    out, lse = run(call | {name: call[name][:0] for name in "kv"})
    assert_rows_are(out, [0] * 13)
    assert_rows_are(lse, [-torch.inf] * 13)


@forms
def test_one_split_ignores_batch_mates(device, form):
    call = latent_call(device, form, lengths=[(1, 700)] + [(2, 90)] * 20, num_splits=1)
    alone = {name: call[name][:1] for name in ("seqused_k", "block_table")}
    alone |= {"cu_seqlens_q": ints([0, 1], device), "max_seqlen_q": 1}
    assert_identical(run(call | alone), tuple(result[:1] for result in run(call)))


@pytest.mark.parametrize("seed", range(8))
def test_random_calls(device, seed):
    pick = random.Random(seed).choice
    lengths = [(pick([0, 1, 1, 4, 19]), pick([0, 1, 31, 64, 333])) for _ in range(3)] + [(1, 40)]
    call = random_call(
        device,
        lengths,
        ("bf16", pick(["bf16", "e4m3"]), "bf16"),
        pick([MLA, MLA, (512, 512), (288, 256)]),
        seed,
        latent=pick(["view", "view", ""]),
        heads=pick([(16, 1), (7, 1), (16, 2)]),
        layout=pick(["packed", "padded", 1, 16, 64]),
        causal=pick([False, True]),
        window=pick([None, None, (40, 3)]),
        sinks=pick([False, True]),
        num_splits=pick([0, 1, 5]),
    )
    assert_right(call)


@pytest.mark.parametrize(("head_dim", "rule"), [((128, 64), "wide-only"), ((384, 256), "rope-dim")])
def test_all_but_cuda_take_q_v_at_any_dims(device, implementation, head_dim, rule):
    call = random_call(device, LENGTHS, head_dim=head_dim, latent="q_v")
    served = supports(q="bf16", head_dim=head_dim, q_v=True, device=device)
    assert bool(served) == (implementation in ("cpu", "sycl"))
    if served:
        assert_right(call)
    else:
        with pytest.raises(ValueError, match=f"rule q-v-{rule}"):
            run(call)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda q_v: q_v[..., :256], ValueError, r"q_v must have shape \[27, 16, 512\]"),
        (lambda q_v: q_v[1:], ValueError, "q_v must have shape"),
        (lambda q_v: q_v.half(), TypeError, "q_v must have the dtype of q"),
        (lambda q_v: q_v.mT.contiguous().mT, ValueError, "q_v must have a stride of 1"),
        (lambda q_v: 1.0, TypeError, "q_v must be"),
    ],
)
def test_a_bad_q_v_is_named(device, change, error, message):
    call = latent_call(device, "q_v")
    with pytest.raises(error, match=message):
        run(call | {"q_v": change(call["q_v"])})


def test_out_may_not_be_q_v(device):
    call = latent_call(device, "q_v")
    with pytest.raises(ValueError, match="out must not share memory with q_v"):
        run(call | {"out": call["q_v"]})


def test_a_head_above_the_limit_is_refused_by_rule(device):
    with pytest.raises(ValueError, match="rule head-dim-limit"):
        run(random_call(device, LENGTHS, head_dim=520))


@pytest.mark.parametrize("form", ["", "view", "q_v"])
@caches
def test_graph_replay_follows_the_lengths(gpu, form, kv):
    call = latent_call(gpu, form, kv, [(1, 4096), (1, 4096), (30, 4096), (2, 4096)])
    call["seqused_k"].fill_(64)
    run(call)  # loads the kernels
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = flash_attn_varlen_func(**call)
    for starts, lengths in (
        ([0, 1, 2, 32, 34], [129, 1, 0, 4096]),
        ([0, 9, 9, 10, 14], [4096] * 4),
    ):
        call["cu_seqlens_q"].copy_(ints(starts, gpu))
        call["seqused_k"].copy_(ints(lengths, gpu))
        result[0].fill_(torch.nan)
        graph.replay()
        assert_right(call, result)


def test_q_v_needs_its_scale(device):
    call = latent_call(device, "q_v") | {"softmax_scale": None}
    with pytest.raises(ValueError, match=r"vLLM takes 64\^-0.5 = 0.125, .* 576\^-0.5 = 0.04167"):
        run(call)
