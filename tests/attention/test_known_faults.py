"""Faults that users of other attention libraries have met, each with its literal right value."""

import math

import pytest
import torch
from attention_helpers import assert_right, assert_rows_are, packed_call, random_call, rows, run
from tensors import assert_identical, ints

# One query goes to the decode kernel, and twenty go to prefill.
both_ops = pytest.mark.parametrize("queries", [1, 20])


def counting_call(device, queries, keys, **options):
    """q=0 and v[j]=j, so that a row's result is the mean index of the keys that it sees."""
    k = torch.randn(keys, 1, 128, device=device).bfloat16()
    return packed_call(rows([0] * queries, device), k, rows(range(keys), device), **options)


@both_ops
@pytest.mark.parametrize("splits", [0, 1, 2, 8, 1000])
def test_lse_base(device, queries, splits):
    call = counting_call(device, queries, 8, num_splits=splits)
    assert_rows_are(run(call)[1], [math.log(8)])
    assert round(run(call)[1][0, 0].item(), 4) == 2.0794
    assert_rows_are(run(call | {"lse_base": "2"})[1], [3.0])


@both_ops
def test_very_negative_scores_are_not_taken_for_masked(device, queries):
    q, k, v = (rows(x, device, torch.float16) for x in ([-200] * queries, [200] * 4, range(4)))
    assert_rows_are(run(packed_call(q, k, v))[0], [1.5])


@pytest.mark.parametrize("queries", [5, 205])
def test_fully_masked_rows(device, queries):
    nans = rows([math.nan] * queries, device)
    out, lse = run(counting_call(device, queries, 2, causal=True, out=nans))
    assert_rows_are(out, [0] * (queries - 2) + [0, 0.5])
    assert_rows_are(lse[:-2], [-math.inf])
    assert lse[-2:].isfinite().all()


@both_ops
def test_sequence_without_keys(device, queries):
    call = counting_call(device, 2 * queries, 4, q_lens=[queries] * 2, k_lens=[0, 4])
    out, lse = run(call)
    assert_rows_are(out, [0] * queries + [1.5] * queries)
    assert_rows_are(lse, [-math.inf] * queries + [math.log(4)] * queries)


@both_ops
def test_batch_without_keys(device, queries):
    call = counting_call(device, queries, 0)
    out, lse = run(call)
    assert_rows_are(out, [0])
    assert_rows_are(lse, [-math.inf])

    out, lse = run(call | {"s_aux": torch.tensor([1.25], device=device)})
    assert_rows_are(out, [0])
    assert_rows_are(lse, [1.25])


@both_ops
def test_garbage_in_unused_slots(device, queries):
    call = random_call(device, [(queries, 13)], layout=16)
    assert call["k"].isnan().any() and call["v"].isnan().any()
    zeroed = call | {"k": call["k"].nan_to_num(), "v": call["v"].nan_to_num()}
    assert_identical(run(call), run(zeroed))
    assert_right(call)


def test_causal_corner(device):
    assert_rows_are(run(counting_call(device, 2, 5, causal=True))[0], [1.5, 2.0])


def test_causal_corner_of_a_prefill(device):
    out, _ = run(counting_call(device, 20, 23, causal=True))
    assert_rows_are(out, [(3 + row) / 2 for row in range(20)])


@pytest.mark.parametrize("queries", [1, 8, 20])
@pytest.mark.parametrize("window", [(3, 0), [3, 0]])
def test_window_edge(device, queries, window):
    assert_rows_are(run(counting_call(device, queries, 8, window_size=window))[0][-1:], [5.5])


@both_ops
def test_softcap_is_applied(device, queries):
    q, k, v = (rows(x, device) for x in ([1] * queries, [100, 50], [1, 0]))
    assert_rows_are(run(packed_call(q, k, v, softmax_scale=1 / 128, softcap=5.0))[0], [0.5])


@both_ops
@pytest.mark.parametrize("splits", [0, 1, 2, 8])
def test_sink_is_counted_once(device, queries, splits):
    sink = torch.tensor([math.log(4)], device=device)
    call = counting_call(device, queries, 4096, window_size=(3, 0), s_aux=sink, num_splits=splits)
    out, lse = run(call | {"v": rows([1] * 4096, device)})
    assert_rows_are(out, [0.5])
    assert_rows_are(lse, [math.log(8)])


@both_ops
@pytest.mark.parametrize("kv", ["e4m3", "e5m2"])
@pytest.mark.parametrize("layout", ["packed", "padded", 16])
def test_descales_on_every_path(device, queries, kv, layout):
    call = random_call(device, [(queries, 300), (1, 45)], ("bf16", kv, "bf16"), layout=layout)
    call["k_descale"], call["v_descale"] = (torch.tensor(x, device=device) for x in (0.25, 0.5))
    out, lse = run(call)
    dequantised = {"k": call["k"].bfloat16() * 0.25, "v": call["v"].bfloat16() * 0.5}
    assert_right(call | dequantised, (out, lse.T))


@both_ops
@pytest.mark.parametrize("tail", [-1, 2**30])
def test_wide_block_table(device, queries, tail):
    call = random_call(device, [(queries, 257)], head_dim=256, layout=16)
    exact = call["block_table"][:, :17].contiguous()
    wide = torch.cat([exact, ints([[tail] * 47], device)], dim=1)
    assert_right(call | {"block_table": wide})
    call["num_splits"] = 1
    assert_identical(run(call | {"block_table": wide}), run(call | {"block_table": exact}))


@pytest.mark.parametrize("heads", [(40, 8), (28, 4), (9, 3), (71, 1), (130, 1)], ids=str)
def test_odd_gqa_ratios(device, heads):
    lengths = [(37, 150), (1, 200), (8, 70)]
    assert_right(random_call(device, lengths, heads=heads, layout=16, causal=True))


def test_gqa_ratio_that_does_not_divide(device):
    with pytest.raises(ValueError, match="k must have a number of heads that divides the 9 heads"):
        run(random_call(device, heads=(9, 2)))


@pytest.mark.parametrize("lengths", [[1, 1, 3], [140, 2, 30]], ids=str)
def test_slices_of_a_fused_tensor(device, lengths):
    fused = torch.randn(sum(lengths), 12, 128, device=device).bfloat16()
    before = fused.clone()
    slices = fused.split([8, 2, 2], dim=1)
    dense = packed_call(*(x.contiguous() for x in slices), lengths, lengths, causal=True)
    assert_right(dense)
    for _ in range(2):
        assert_identical(run(packed_call(*slices, lengths, lengths, causal=True)), run(dense))
    assert_identical(fused, before)


@pytest.mark.parametrize("own", [(1, 1500), (5, 700), (150, 400)], ids=str)
@pytest.mark.parametrize("most_queries", [1, 8, 70])
@pytest.mark.parametrize("window", [None, (300, 0)], ids=str)
def test_batch_mates_change_no_bit(device, own, most_queries, window):
    lengths = [(1 + i * 13 % most_queries, i * 97 % 600) for i in range(63)]
    lengths.insert(41, own)
    call = random_call(
        device, lengths, heads=(8, 2), layout=16, causal=True, window=window, num_splits=1
    )
    first, end = call["cu_seqlens_q"][41:43].tolist()
    alone = call | {
        "q": call["q"][first:end],
        "out": None,
        "cu_seqlens_q": ints([0, own[0]], device),
        "seqused_k": call["seqused_k"][41:42],
        "block_table": call["block_table"][41:42, : math.ceil(own[1] / 16)],
        "max_seqlen_q": own[0],
        "max_seqlen_k": own[1],
    }
    assert_identical([result[first:end] for result in run(call)], list(run(alone)))
