"""Chunks, causality by sequence, ranges, dense masks and context parallelism."""

import math

import pytest
import torch
from attention_helpers import (
    BF16,
    assert_right,
    assert_rows_are,
    packed_call,
    random_call,
    rows,
    run,
)
from tensors import ints

import kernelcut
from kernelcut._ops.attention.verify.calls import expected_of

LENGTHS = ((150, 700), (1, 517), (4, 300), (40, 40), (12, 5))


def counting_call(device, queries, keys, **options):
    """q is 0 and v[j] is j, so a row is the mean of the keys that it sees."""
    q, v = rows([0] * queries, device), rows(range(keys), device)
    return packed_call(q, torch.ones_like(v), v, **options)


@pytest.mark.parametrize(
    ("options", "means"),
    [
        ({"attention_chunk": 4}, [1.5, 5.5, 5.5, 5.5, 5.5, 8]),
        ({"attention_chunk": 4, "causal": True}, [1.5, 4, 4.5, 5, 5.5, 8]),
        ({"attention_chunk": 4, "window_size": (1, 1)}, [2.5, 4.5, 5, 6, 6.5, 8]),
    ],
)
def test_a_chunk_is_counted_from_the_first_key(device, options, means):
    assert_rows_are(run(counting_call(device, 6, 9, **options))[0], means)


@pytest.mark.parametrize("dtype", [torch.int32, torch.bool])
@pytest.mark.parametrize("causal", [False, True])
def test_dynamic_causal_takes_the_place_of_causal(device, dtype, causal):
    q, v = rows([0] * 4, device), rows([0, 1, 2, 0, 1, 2], device)
    flags = torch.tensor([1, 0], dtype=dtype, device=device)
    call = packed_call(q, v, v, [2, 2], [3, 3], causal=causal, dynamic_causal=flags)
    assert_rows_are(run(call)[0], [0.5, 1, 1, 1])


def test_ranges_may_be_empty_overlap_or_pass_the_end(device):
    ranges = [[[0, 2], [1, 3]], [[5, 5], [7, 2]], [[-9, 1], [7, 2**31 - 1]], [[200, 300], [4, 5]]]
    out, lse = run(counting_call(device, 4, 9, key_ranges=ints(ranges, device)))
    assert_rows_are(out, [1, 0, 5, 4])
    assert_rows_are(lse, [math.log(3), -math.inf, math.log(3), 0])


def test_no_range_at_all_hides_every_key(device):
    ranges = torch.empty(2, 0, 2, dtype=torch.int32, device=device)
    assert_rows_are(run(counting_call(device, 2, 9, key_ranges=ranges))[1], [-math.inf] * 2)


def test_a_dense_mask_covers_the_last_keys(device):
    mask = torch.tensor([[0, 0, 0], [0, 0, 1], [1, 1, 1]], dtype=torch.bool, device=device)
    assert_rows_are(run(counting_call(device, 3, 5, attn_mask=mask))[0], [0.5, 5 / 3, 2])
    assert_rows_are(run(counting_call(device, 3, 2, attn_mask=mask))[0], [0, 1, 0.5])


def test_a_bias_is_added_after_the_soft_cap(device):
    bias = torch.tensor([[-math.inf, 20, 20 + math.log(3)]], device=device)
    out, lse = run(counting_call(device, 1, 3, attn_mask=bias, softcap=1.0))
    assert_rows_are(out, [1.75])
    assert_rows_are(lse, [20 + math.log(4)])


@pytest.mark.parametrize("queries", [1, 3, 20])
@pytest.mark.parametrize(
    "options",
    [{"causal": True}, {"window_size": (30, 2)}, {"attention_chunk": 32}, {"alibi": True}],
)
def test_the_ranks_of_a_sequence_merge_into_its_attention(device, queries, options):
    whole = random_call(device, [(queries, 101)], alibi="alibi" in options)
    whole |= {name: value for name, value in options.items() if name != "alibi"}
    outs, lses = [], []
    for rank in range(3):
        k, v = (whole[name][:101][rank::3] for name in "kv")
        shard = {"k": k, "v": v, "cu_seqlens_k": ints([0, len(k)], device), "cp_rank": rank}
        shard |= {"cp_world_size": 3, "cp_tot_seqused_k": ints([101], device)}
        assert_right(whole | shard)
        out, lse = run(whole | shard)
        outs.append(out.float()), lses.append(lse)
    weights = torch.stack(lses).softmax(0)[..., None]
    out, lse = run(whole)
    torch.testing.assert_close((weights * torch.stack(outs)).sum(0), out.float(), atol=0.02, rtol=0)
    torch.testing.assert_close(torch.stack(lses).logsumexp(0), lse)


def random_masks(call, kind):
    tokens, heads = call["q"].shape[:2]
    device = call["q"].device
    if kind == "ranges":
        begins = torch.tensor([-5, 200, 420, 600]) + torch.randint(20, (tokens, 4))
        ranges = torch.stack([begins, begins + torch.randint(-5, 70, (tokens, 4))], dim=-1)
        return {"key_ranges": ranges.int().to(device)}
    if kind == "tree":
        return {"attn_mask": torch.rand(tokens, 13, device=device) < 0.5}
    if kind == "by head":
        return {"attn_mask": (torch.rand(heads, tokens, 702, device=device) < 0.5).transpose(0, 1)}
    if kind == "all":
        return random_masks(call, "ranges") | random_masks(call, "bf16") | {"attention_chunk": 256}
    dtype = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}[kind]
    bias = (3 * torch.randn(tokens, heads, 640, device=device)).to(dtype)
    return {"attn_mask": bias.masked_fill(bias < -3, -math.inf)}


KINDS = ["ranges", "tree", "by head", "fp32", "fp16", "bf16", "all"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("dtypes", "head_dim", "options"),
    [
        (BF16, 128, {"layout": 16, "causal": True, "poison": True}),
        (("bf16", "e4m3", "bf16"), 64, {"heads": (6, 1), "softcap": 4.0, "alibi": True}),
        (BF16, 512, {"layout": "padded", "sinks": True, "poison": True}),
    ],
)
def test_random_masks(device, kind, dtypes, head_dim, options):
    call = random_call(device, LENGTHS, dtypes, head_dim, **options)
    assert_right(call | random_masks(call, kind))


@pytest.mark.parametrize("queries", [1, 100])
def test_pages_that_no_range_reaches_need_not_exist(device, queries):
    call = random_call(device, [(queries, 2000)], layout=16)
    call["key_ranges"] = ints([[0, 20], [1800, 2000]], device).expand(len(call["q"]), 2, 2)
    wanted = run(call)
    call["block_table"][0, 2:112] = -1
    assert all(map(torch.equal, run(call), wanted))


def test_a_graph_takes_the_masks(device):
    call = random_call(device, LENGTHS)
    call |= random_masks(call, "all")
    del call["out"]
    torch.compiler.reset()
    compiled = torch.compile(kernelcut.flash_attn_varlen_func, fullgraph=True, backend="aot_eager")
    assert all(map(torch.equal, compiled(**call), kernelcut.flash_attn_varlen_func(**call)))


@pytest.mark.parametrize(
    ("name", "value", "error", "wanted"),
    [
        ("attention_chunk", -1, ValueError, "be at least 0"),
        ("attention_chunk", 1.5, TypeError, "be an integer"),
        ("dynamic_causal", torch.ones(2, dtype=torch.bool), ValueError, r"have shape \[1\]"),
        ("dynamic_causal", torch.ones(1), TypeError, "be torch.int32 or torch.bool"),
        ("key_ranges", torch.zeros(3, 5, 2, dtype=torch.int32), ValueError, "have shape"),
        ("key_ranges", torch.zeros(3, 2, dtype=torch.int32), ValueError, "have shape"),
        ("key_ranges", torch.zeros(3, 1, 2, dtype=torch.int64), TypeError, "be torch.int32"),
        ("attn_mask", torch.zeros(2, 5), ValueError, "have shape"),
        ("attn_mask", torch.zeros(3, 2, 5), ValueError, "have shape"),
        ("attn_mask", torch.zeros(5, 3).T, ValueError, "have a stride of 1"),
        ("attn_mask", torch.zeros(3, 5, dtype=torch.uint8), TypeError, "be torch.bool"),
        ("cp_world_size", 0, ValueError, "be from 1"),
        ("cp_rank", 1, ValueError, "be below cp_world_size"),
        ("cp_tot_seqused_k", torch.ones(2, dtype=torch.int32), ValueError, r"have shape \[1\]"),
    ],
)
def test_a_bad_mask_is_named(device, name, value, error, wanted):
    value = value.to(device) if isinstance(value, torch.Tensor) else value
    with pytest.raises(error, match=f"{name} must {wanted}"):
        run(counting_call(device, 3, 5, **{name: value}))


def test_several_ranks_need_the_whole_lengths(device):
    with pytest.raises(ValueError, match="cp_tot_seqused_k must be a tensor when cp_world_size is"):
        run(counting_call(device, 3, 5, cp_world_size=2))


def test_a_mask_on_another_device_is_named(gpu):
    with pytest.raises(ValueError, match="attn_mask must be on the device of q"):
        run(counting_call(gpu, 3, 5, attn_mask=torch.zeros(3, 5)))


@pytest.mark.parametrize("queries", [1, 20])
def test_the_ranks_count_a_sink_once(device, queries):
    call = counting_call(device, queries, 2, s_aux=torch.tensor([math.log(4)], device=device))
    call |= {"cp_world_size": 2, "cp_tot_seqused_k": ints([4], device)}
    states = [run(call | {"cp_rank": rank}) for rank in range(2)]
    _, lse = kernelcut.merge_states(
        *(torch.stack(each, 1) for each in zip(*states, strict=True)), lse_base="e"
    )
    assert_rows_are(lse, [math.log(8)] * queries)


@pytest.mark.parametrize("total", [4, 10])
def test_a_rank_must_hold_its_share_of_the_keys(device, total, monkeypatch):
    monkeypatch.setenv("KERNELCUT_CHECK", "1")
    call = counting_call(device, 1, 4, cp_world_size=2, cp_tot_seqused_k=ints([total], device))
    with pytest.raises(ValueError, match=f"with {total // 2} keys, but it has 4"):
        run(call)


def hiding_the_second_page(how, call):
    tokens, heads = call["q"].shape[:2]
    device = call["q"].device
    if how == "ranks":  # position 33 is another rank's, so the second range holds no key
        ranges = ints([[0, 4], [33, 34], [64, 96]], device).expand(tokens, 3, 2)
        return {"key_ranges": ranges, "cp_world_size": 2, "cp_tot_seqused_k": ints([96], device)}
    seen = (torch.arange(48, device=device) // 16 != 1).repeat(tokens, heads, 1)
    return {"attn_mask": seen if how == "boolean" else seen.float().log()}


@pytest.mark.parametrize("entry", [-1, 1 << 30])
@pytest.mark.parametrize("how", ["ranks", "boolean", "additive"])
def test_a_page_must_exist_only_if_a_query_sees_it(device, how, entry, monkeypatch):
    monkeypatch.setenv("KERNELCUT_CHECK", "1")
    call = random_call(device, [(3, 48)], layout=16)
    call |= hiding_the_second_page(how, call)
    wanted = run(call)
    call["block_table"][0, 1] = entry
    assert all(map(torch.equal, run(call), wanted))
    assert_right(call)
    if how == "ranks":
        call["cp_rank"] = 1
    else:
        call["attn_mask"][2, 3, 31] = 1
    with pytest.raises(ValueError, match=rf"block_table\[0, 1\] = {entry}"):
        run(call)


@pytest.mark.parametrize("shape", [(2, 1, 1, 40), (1, 4, 20, 33), (2, 4, 25, 50)], ids=str)
def test_a_mask_by_sequence(device, shape):
    call = random_call(device, [(20, 40), (3, 37)])
    assert_right(call | {"attn_mask": torch.rand(shape, device=device) < 0.6})


def test_a_mask_by_sequence_needs_a_row_for_each_query(device, monkeypatch):
    monkeypatch.setenv("KERNELCUT_CHECK", "1")
    with pytest.raises(ValueError, match="attn_mask must have a row for each of the 3 queries"):
        run(counting_call(device, 3, 5, attn_mask=torch.zeros(1, 1, 2, 5, device=device)))


@pytest.mark.parametrize("queries", [1, 20])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_row_whose_bias_is_the_lowest_number(device, queries, dtype):
    lowest = torch.finfo(dtype).min
    mask = torch.full((queries, 4), lowest, dtype=dtype, device=device)
    call = counting_call(device, queries, 4, attn_mask=mask)
    out, lse = run(call)
    assert_rows_are(out, [1.5] * queries)
    assert (lse == lowest).all()
    assert_rows_are(expected_of(call).out.float(), [1.5] * queries)
    mask[:, 3] *= 0.9
    assert_rows_are(run(call)[0], [3] * queries)


@pytest.mark.parametrize("lse_base", ["e", "2"])
@pytest.mark.parametrize("sink", [1e4, 3e38, math.inf])
def test_a_huge_sink_takes_all_the_weight_even_after_a_merge(device, sink, lse_base):
    call = counting_call(device, 1, 4, lse_base=lse_base)
    states = run(call | {"s_aux": torch.tensor([sink], device=device)}), run(call)
    stacked = (torch.stack(each, 1) for each in zip(*states, strict=True))
    assert_rows_are(states[0][0], [0])
    assert_rows_are(kernelcut.merge_states(*stacked, lse_base=lse_base)[0], [0])
