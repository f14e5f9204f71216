"""The logits of contiguous and of paged keys."""

import random
from dataclasses import replace

import pytest
import torch
from tensors import ints

import kernelcut
from kernelcut._ops.indexer import reference
from kernelcut._ops.indexer.calls import E4M3, Draws

INF = float("inf")


def test_a_logit_is_the_weighted_sum_of_rectified_products_times_the_scale(device):
    q = torch.tensor([1.0, -1.0]).view(1, 2, 1).repeat(1, 1, 128).to(device, E4M3)
    k = torch.tensor([2.0, -1.0, 1.0]).view(3, 1).repeat(1, 128).to(device, E4M3)
    scale = torch.tensor([0.5, 0.25, 1.0], device=device)
    weights = torch.tensor([[3.0, -5.0]], device=device)
    arguments = (weights, ints([0], device), ints([2], device))

    wanted = [[3 * 256 * 0.5, -5 * 128 * 0.25, -INF]]
    assert kernelcut.fp8_mqa_logits(q, (k, scale), *arguments).tolist() == wanted
    assert reference.contiguous_scores(q, k, scale, *arguments).cleaned().tolist() == wanted


@pytest.mark.parametrize("dim", [32, 64, 128])
def test_a_page_holds_all_its_keys_and_then_their_scales(device, dim):
    plain = Draws(32, dim, device).contiguous(128, [0], [100])
    parts = [plain.k.view(torch.uint8).view(2, -1), plain.scale.view(torch.uint8).view(2, -1)]
    cache = torch.cat(parts, 1).flip(0).view(2, 64, 1, dim + 4)
    table = ints([[1, 0]], device)
    schedule = kernelcut.get_paged_mqa_logits_metadata(plain.ends, 64, 132)

    logits = kernelcut.fp8_paged_mqa_logits(
        plain.q[None], cache, plain.weights, plain.ends, table, schedule, 128, True
    )
    assert plain.wrong_with_logits(logits) == []


@pytest.mark.parametrize("seed", range(24))
def test_random_calls_agree_with_the_reference(device, seed):
    pick = random.Random(seed)
    heads, dim = pick.choice([1, 8, 16, 32, 33, 64]), pick.choice([32, 64, 128])
    draws = Draws(heads, dim, device, seed, exact=pick.random() < 0.5)
    if seed % 2:
        keys = pick.randint(1, 1200)
        ranges = [sorted(pick.choices(range(keys + 1), k=2)) for _ in range(pick.randint(1, 40))]
        inputs = draws.contiguous(keys, *zip(*ranges, strict=True))
    else:
        next_n, by_row = pick.randint(1, 6), pick.random() < 0.5
        lengths = [pick.choices(range(900), k=next_n) for _ in range(pick.randint(1, 5))]
        lengths = lengths if by_row else [own[0] for own in lengths]
        inputs = draws.paged(
            lengths, next_n, pick.choice([16, 32, 64, 80]), 16 * pick.randint(0, 3)
        )

    assert inputs.wrong_with_logits(inputs.logits()) == []
    assert inputs.wrong_with_indices(inputs.indexer_topk(pick.choice([1, 30, 256]))) == []


def test_each_row_of_a_sequence_sees_one_key_more_than_the_row_before(device):
    inputs = Draws(32, 128, device).paged([70, 2], next_n=4)
    assert inputs.logits().isfinite().sum(1).tolist() == [67, 68, 69, 70, 0, 0, 1, 2]


def test_columns_beyond_the_block_table_are_cleaned_too(device):
    inputs = replace(Draws(64, 128, device).paged([[65, 3]], next_n=2), width=5000)
    assert inputs.wrong_with_logits(inputs.logits()) == []


def test_max_seqlen_k_puts_each_rows_first_key_in_column_0(device):
    inputs = Draws(64, 128, device).contiguous(700, [0, 333, 650], [60, 400, 700])
    shifted, whole = kernelcut.fp8_mqa_logits(*inputs.arguments, False, 67), inputs.logits()

    assert shifted.shape == (3, 67)
    for row, (start, end) in enumerate([(0, 60), (333, 400), (650, 700)]):
        assert torch.equal(shifted[row, : end - start], whole[row, start:end])


def test_a_nan_key_spoils_its_own_logit_alone(device):
    inputs = Draws(64, 128, device).contiguous(40, [0, 8], [40, 40])
    before = inputs.logits()
    inputs.k.view(torch.uint8)[7, 100] = 0x7F
    before[0, 7] = torch.nan
    torch.testing.assert_close(inputs.logits(), before, rtol=0, atol=0, equal_nan=True)


def test_strided_arguments_give_the_same_bits(device):
    def spread(tensor, dim):
        wide = tensor.view(torch.uint8) if tensor.dtype == E4M3 else tensor
        return torch.stack([wide * 0, wide], dim + 1).select(dim + 1, 1).view(tensor.dtype)

    plain = Draws(32, 64, device).contiguous(300, [0, 9, 20], [290, 300, 21])
    strided = replace(
        plain,
        q=spread(plain.q, 1),
        weights=spread(plain.weights, 1),
        k=spread(plain.k, 0),
        scale=spread(plain.scale, 0)[:, None],
        starts=spread(plain.starts, 0),
        ends=spread(plain.ends, 0),
    )
    assert torch.equal(strided.logits(), plain.logits())

    paged = Draws(32, 64, device).paged([[100, 7], [64, 65]], next_n=2)
    sliced = replace(
        paged,
        q=spread(paged.q, 0),
        kv_cache=spread(paged.kv_cache, 0).squeeze(2),
        lengths=spread(paged.lengths, 1),
        block_table=paged.block_table[:, :2],
    )
    assert torch.equal(sliced.logits(), paged.logits())


def test_a_page_may_lie_beyond_2_gib(device):
    near = Draws(32, 128, device).paged([150])  # uses three pages of four
    storage = near.kv_cache.new_empty(3 * 2**30 + 64 * 132)  # of which little is ever touched
    far = storage.as_strided(near.kv_cache.shape, (2**30, 132, 132, 1)).copy_(near.kv_cache)
    assert torch.equal(replace(near, kv_cache=far).logits(), near.logits())


def test_a_rows_logits_do_not_depend_on_its_batch(device):
    batch = Draws(32, 128, device).contiguous(900, range(64), [900] * 64)
    alone = replace(
        batch, **{name: getattr(batch, name)[41:42] for name in ("q", "weights", "starts", "ends")}
    )
    assert torch.equal(alone.logits()[0], batch.logits()[41])


def test_calls_without_rows_or_keys_give_empty_results(device):
    draws = Draws(32, 128, device)
    assert draws.contiguous(5, [], []).logits().shape == (0, 5)
    assert draws.contiguous(0, [0], [0]).logits().shape == (1, 0)
    assert draws.contiguous(0, [0], [0]).indexer_topk(2).tolist() == [[-1, -1]]
    assert draws.paged([]).indexer_topk(2).shape == (0, 2)
    assert replace(draws.paged([0]), width=2).logits().tolist() == [[-INF, -INF]]


def test_the_schedule_cuts_the_segments_of_all_sequences_into_equal_shares(device):
    lengths = ints([1024, 0, 257, 512], device)  # of 4, 0, 2 and 2 segments
    wanted = [[0, 0], [0, 2], [2, 0], [3, 0], [4, 0]]
    for given in (lengths, torch.stack([lengths // 2, lengths], 1)):
        schedule = kernelcut.get_paged_mqa_logits_metadata(given, 64, 4)
        assert (schedule.dtype, schedule.tolist()) == (torch.int32, wanted)
