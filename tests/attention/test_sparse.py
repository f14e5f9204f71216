"""``sparse_attention``."""

import math
import random

import pytest
import torch
from attention_helpers import assert_right, assert_rows_are, random_call, rows, run
from tensors import assert_identical, ints

from kernelcut import flash_attn_varlen_func, sparse_attention
from kernelcut._ops.attention import reference

MLA = (576, 512)
LENGTHS = ((3, 300), (1, 20), (4, 129))


def sparse_call(device, kv="bf16", lengths=LENGTHS, seed=0, **options):
    options = {"heads": (16, 1), "layout": 64, "latent": "view", "top_k": 70, **options}
    return random_call(device, lengths, ("bf16", kv, "bf16"), MLA, seed, **options)


def counting_cache(device):
    """Slot j holds j, and under a zero query every key weighs the same."""
    cache = rows(range(64), device, head_dim=576)
    return rows([0, 0, 0], device, heads=4, head_dim=576), cache, cache[..., :512]


def test_minus_one_is_skipped_wherever_it_stands(device):
    indices = ints([[-1, 3, -1, 9], [40, 2, 3, -1], [-1, -1, -1, -1]], device)
    out, lse = sparse_attention(*counting_cache(device), indices, return_softmax_lse=True)
    assert_rows_are(out, [6, 15, 0])
    assert_rows_are(lse.T, [math.log(2), math.log(3), -math.inf])


def test_no_indices_at_all(device):
    indices = torch.empty(3, 0, dtype=torch.int32, device=device)
    out, lse = sparse_attention(*counting_cache(device), indices, return_softmax_lse=True)
    assert_rows_are(out, [0, 0, 0])
    assert_rows_are(lse.T, [-math.inf] * 3)


def test_an_empty_cache(device):
    q, k, v = counting_cache(device)
    assert_rows_are(sparse_attention(q, k[:0], v[:0], ints([[-1]] * 3, device)), [0, 0, 0])


def test_no_tokens(device):
    q, k, v = counting_cache(device)
    assert sparse_attention(q[:0], k, v, ints([[1]], device)[:0]).shape == (0, 4, 512)


def test_positions_go_through_the_block_table(device):
    q, k, _ = counting_cache(device)
    pages = k.unflatten(0, (4, 16))
    out = sparse_attention(
        q,
        pages,
        pages[..., :512],
        ints([[1], [17], [1]], device),
        cu_seqlens_q=ints([0, 2, 3], device),
        seqused_k=ints([20, 5], device),
        block_table=ints([[3, 0], [2, -1]], device),
    )
    assert_rows_are(out, [49, 1, 33])


def test_the_reference_is_a_softmax_over_the_gathered_rows():
    call = sparse_call("cpu", lengths=[(1, 200)], layout="packed")
    keys = call["k"][call["indices"][0].long(), 0].double()
    wanted = (call["q"][0].double() @ keys.T / 24).softmax(-1) @ keys[:, :512]
    torch.testing.assert_close(reference.sparse_attention(**call).out[0], wanted)


def test_all_earlier_keys_give_causal_attention(device):
    call = sparse_call(device, lengths=[(30, 30)])
    keys = torch.arange(30, dtype=torch.int32, device=device)
    call["indices"] = torch.where(keys <= torch.arange(33, device=device)[:, None], keys, -1)
    dense = {name: value for name, value in call.items() if name != "indices"}
    assert_right(dense | {"causal": True}, sparse_attention(**call))


@pytest.mark.parametrize("form", ["view", "q_v"])
def test_vllms_route_is_a_varlen_call_over_pages_of_one_slot(device, form):
    call = sparse_call(device, latent=form, slots=True)
    slots = call["indices"].sort(descending=True).values
    result = flash_attn_varlen_func(
        call["q"],
        *(call[name].flatten(0, 1)[:, None] for name in "kv"),
        max_seqlen_q=1,
        cu_seqlens_q=ints(range(len(slots) + 1), device),
        max_seqlen_k=slots.shape[1],
        seqused_k=(slots >= 0).sum(1).int(),
        block_table=slots,
        q_v=call.get("q_v"),
        softmax_scale=576**-0.5,
        causal=True,
        return_softmax_lse=True,
    )
    assert_right(call, result)


@pytest.mark.parametrize("seed", range(10))
def test_random_calls(device, seed):
    pick = random.Random(seed).choice
    call = sparse_call(
        device,
        pick(["bf16", "e4m3"]),
        [(pick([0, 1, 5]), pick([0, 1, 64, 333])) for _ in range(3)] + [(2, 90)],
        seed,
        heads=pick([(16, 1), (71, 1), (4, 2)]),
        layout=pick(["packed", "padded", 1, 23, 64]),
        latent=pick(["view", "q_v", ""]),
        top_k=pick([1, 33, 64, 400]),
        slots=pick([False, True]),
        sinks=pick([False, True]),
        lse_base=pick(["e", "2"]),
        num_splits=pick([0, 1, 5]),
    )
    assert_right(call)


def test_rows_of_656_bytes_hold_latent_descales_and_rope(device):
    """The rope alone makes the second key three times as heavy as the first."""
    latent = torch.full((2, 1, 512), 2.0).to(torch.float8_e4m3fn)
    descales = torch.tensor([[[1, 2, 4, 2.0**-40]], [[5, 2, 0, 2.0**-40]]])
    rope = rows([0, 1], "cpu", head_dim=64)
    cache = torch.cat([x.view(torch.uint8) for x in (latent, descales, rope)], dim=-1).to(device)
    q = torch.cat([rows([0], device, head_dim=512), rows([1], device, head_dim=64)], dim=-1)
    indices = ints([[1, -1, 0]], device)
    out = sparse_attention(q, cache, cache, indices, softmax_scale=math.log(3) / 64)
    assert_rows_are(out.view(4, 128), [8, 4, 2, 2.0**-39])


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("q", lambda c: c["q"].half(), TypeError, "q must be torch.bfloat16 over"),
        ("q", lambda c: c["q"][..., :448], ValueError, "q must have head dim 576 over"),
        ("v", lambda c: c["v"][..., :512], ValueError, "v must be k itself"),
        ("k_descale", lambda c: c["q"].new_ones(()), ValueError, "k_descale must be None"),
    ],
)
def test_bad_arguments_beside_rows_of_656_bytes(device, name, change, error, message):
    call = sparse_call(device, "e4m3", row_bytes=656)
    with pytest.raises(error, match=message):
        sparse_attention(**call | {name: change(call)})


def test_indices_past_the_valid_length_are_ignored(device):
    indices = ints([[3, 9, 1 << 20], [40, 2, 3], [5, 6, 7]], device)
    lengths = ints([2, 3, 0], device)
    out = sparse_attention(*counting_cache(device), indices, gather_kv_valid_length=lengths)
    assert_rows_are(out, [6, 15, 0])


@pytest.mark.parametrize("overlapping", [False, True])
def test_the_dense_call_takes_flashattention_4s_indices(device, overlapping):
    """Each token is a sequence, and its keys start at rows 0, 10 and 20."""
    q, k, v = counting_cache(device)
    call = {
        "max_seqlen_q": 1,
        "cu_seqlens_q": ints([0, 1, 2, 3], device),
        "max_seqlen_k": 40,
        "cu_seqlens_k": ints([0, 10, 20, 64], device),
        "seqused_k": ints([40, 40, 40], device) if overlapping else None,
        "gather_kv_indices": ints([[3, 9, 50], [4, -1, 8], [5, 39, 7]], device),
        "gather_kv_valid_length": ints([2, 3, 2], device),
    }
    compiled = torch.compile(flash_attn_varlen_func, fullgraph=True, backend="aot_eager")
    for function in (flash_attn_varlen_func, compiled):
        assert_rows_are(function(q, k, v, **call), [6, 16, 42])
    with pytest.raises(ValueError, match="causal must be left out beside gather_kv_indices"):
        flash_attn_varlen_func(q, k, v, **call, causal=True)


def test_rows_of_584_bytes_have_their_exponents_after_the_page(device):
    """Slot 1 of a page of 3 holds 1.5 in every group, under the descales 2^-3 to 2^3."""
    page = torch.full((3 * 584,), 0xFF, dtype=torch.uint8)
    page[576:1024] = torch.full((448,), 1.5).to(torch.float8_e4m3fn).view(torch.uint8)
    page[1024:1152] = torch.full((64,), -5.0).bfloat16().view(torch.uint8)
    page[3 * 576 + 8 : 3 * 576 + 15] = torch.arange(124, 131)
    cache = page.view(1, 3, 1, 584).to(device)
    out = sparse_attention(rows([0], device, head_dim=512), cache, cache, ints([[1]], device))
    assert_rows_are(out.view(8, 64), [*(1.5 * 2.0**power for power in range(-3, 4)), -5])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda k: k[0], r"k must have shape \[pages, page size, 1, 584\]"),
        (lambda k: k[:, ::2], "k must be contiguous within each page"),
    ],
)
def test_rows_of_584_bytes_need_whole_pages(device, change, message):
    cache = change(torch.zeros(2, 8, 1, 584, dtype=torch.uint8, device=device))
    with pytest.raises(ValueError, match=message):
        sparse_attention(rows([0], device, head_dim=512), cache, cache, ints([[1]], device))


def test_each_kv_head_sees_its_own_keys(device):
    cache = rows(range(64), device, heads=2)
    indices = ints([[[3, 9, -1], [-1, -1, 40]], [[-1, -1, -1], [1, 2, 6]]], device)
    out = sparse_attention(rows([0, 0], device, heads=4), cache, cache, indices)
    assert_rows_are(out.flatten(0, 1), [6, 6, 40, 40, 0, 0, 3, 3])


def test_a_bad_index_is_named_with_its_kv_head():
    cache, indices = rows(range(8), "cpu", heads=2), ints([[[3, 1], [0, 8]]], "cpu")
    with pytest.raises(ValueError, match=r"indices\[0, 1, 1\] = 8"):
        sparse_attention(rows([0], "cpu", heads=4), cache, cache, indices)


def test_one_split_ignores_batch_mates(device):
    call = sparse_call(device, lengths=[(40, 900)], top_k=600, slots=True, num_splits=1)
    together = sparse_attention(**call | {"out": None})[0]
    first = {name: call[name][:1] for name in ("q", "indices")}
    assert_identical(sparse_attention(**call | first | {"out": None})[0], together[:1])


@pytest.mark.parametrize("slots", [False, True])
@pytest.mark.parametrize("index", [-2, 2**31 - 1, 12 * 64])
def test_an_index_out_of_range_raises_on_the_cpu_and_is_skipped_on_a_gpu(device, slots, index):
    call = sparse_call(device, slots=slots)
    call["indices"][2, 5] = index
    if device == "cpu":
        with pytest.raises(ValueError, match=rf"indices must be -1, or .*\[2, 5\] = {index}"):
            sparse_attention(**call)
    else:
        result = sparse_attention(**call)
        call["indices"][2, 5] = -1
        assert_right(call, result)


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("indices", lambda _: None, TypeError, "indices must be a torch.Tensor"),
        ("indices", lambda x: x.long(), TypeError, "indices must be torch.int32"),
        ("indices", lambda x: x[1:], ValueError, r"indices must have shape \[11, "),
        ("indices", lambda x: x[:, None].expand(-1, 2, -1), ValueError, "indices must have shape"),
        ("indices", lambda x: x[:, ::2], ValueError, "indices must have a stride of 1"),
        ("cu_seqlens_q", lambda _: None, ValueError, "seqused_k must come with cu_seqlens_q"),
        ("seqused_k", lambda _: None, ValueError, "exactly one of cu_seqlens_k and seqused_k"),
        ("k_descale", lambda _: None, ValueError, "k_descale must be a tensor"),
        ("q", lambda q: q.to(torch.float8_e4m3fn), TypeError, "q must be .*16"),
    ],
)
def test_bad_arguments_are_named(device, name, change, error, message):
    call = sparse_call(device, "e4m3")
    with pytest.raises(error, match=message):
        sparse_attention(**call | {name: change(call[name])})


@pytest.mark.parametrize("options", [{"latent": "q_v"}, {"slots": True, "row_bytes": 656}])
def test_it_compiles_as_one_graph(device, options):
    call = sparse_call(device, "e4m3", **options) | {"out": None}
    assert_right(call, torch.compile(sparse_attention, fullgraph=True, backend="aot_eager")(**call))


@pytest.mark.parametrize("kv", ["bf16", "e4m3"])
def test_graph_replay_follows_the_indices_and_the_lengths(gpu, kv):
    call = sparse_call(gpu, kv, [(2, 3000)] * 4, top_k=2048)
    indices = call["indices"].clone()
    call["indices"].fill_(-1)
    run(call)  # loads the kernels
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = sparse_attention(**call)
    call["indices"].copy_(indices)
    for starts in ([0, 2, 4, 6, 8], [0, 0, 5, 6, 7]):
        call["cu_seqlens_q"].copy_(ints(starts, gpu))
        result[0].fill_(torch.nan)
        graph.replay()
        assert_right(call, result)
