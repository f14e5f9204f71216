"""Selection from given logits, and from queries in one call."""

import random

import pytest
import torch
from tensors import ints

import kernelcut
from kernelcut import _C
from kernelcut._ops.indexer.calls import Draws, top_k_in_ranges
from kernelcut._ops.indexer.reference import Scores
from kernelcut._ops.indexer.verify import DISTRIBUTIONS

INF, NAN = float("inf"), float("nan")


@pytest.mark.parametrize(
    ("row", "start", "end", "wanted"),
    [
        ([9, 1, 7, 3, 8, 9], 1, 5, [1, 2, 3]),
        ([NAN, 5, 4, NAN], 1, 3, [0, 1, -1]),
        ([1, 2, 3], 2, 2, [-1, -1, -1]),
        ([1, 2, 1, 1, 2], 0, 5, [0, 1, 4]),
        ([-0.0, -0.0, -0.0, 0.0, -1], 0, 5, [0, 1, 2]),
        ([0, -INF, -INF, -INF, -INF, 5], 1, 6, [0, 1, 4]),
        ([INF, 3e38, -NAN, INF, INF], 0, 5, [0, 2, 3]),
    ],
)
def test_indices_count_from_the_start_ascend_and_are_padded(device, row, start, end, wanted):
    scores = Scores(torch.tensor([row]).float(), ints([start], "cpu"), ints([end], "cpu"))
    assert scores.top_k(3).tolist() == [wanted]
    assert top_k_in_ranges(*(part.to(device) for part in scores), 3).tolist() == [wanted]


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize("column_stride", [1, 3])
def test_selection_is_exact_for_any_scores(device, distribution, column_stride):
    pick, width = random.Random(distribution), 20_001
    ranges = [sorted(pick.sample(range(width + 1), 2)) for _ in range(5)]
    starts, ends = ints([[0, width], *ranges], "cpu").T
    scores = Scores(DISTRIBUTIONS[distribution](torch.randn(6, width)), starts, ends)
    logits = torch.empty(6, width * column_stride, device=device)[:, ::column_stride]
    logits.copy_(scores.logits.where(scores.valid(), NAN))

    k = pick.choice([7, 512, 2048, 3000])
    indices = top_k_in_ranges(logits, starts.to(device), ends.to(device), k)
    assert torch.equal(indices.cpu(), scores.top_k(k))


@pytest.mark.parametrize("rows", [1, 20])
@pytest.mark.parametrize("background", [0.0, -INF])
def test_ties_go_to_the_earliest_keys_however_far_along_a_long_row(device, rows, background):
    # The row starts off a 16-byte boundary, and its best keys and its ties lie all along it.
    width, best, tied = 131_072, range(70, 131_000, 997), range(5, 131_000, 101)
    logits = torch.full((width,), background, device=device)
    logits[3:][tied], logits[3:][best] = 1, 2
    ranges = ints([[3, width]] * rows, device).T
    by_merit = list(dict.fromkeys([*best, *tied, *range(width - 3)]))

    for k in (100, len(best), 1000, 2048, 100_000, width - 4):
        indices = top_k_in_ranges(logits.expand(rows, -1), *ranges, k)
        assert torch.equal(indices, ints(sorted(by_merit[:k]), device).expand(rows, -1))


@pytest.mark.parametrize(("lengths", "best"), [([5, 1], [3, 4, -1]), ([[2, 6], [1, 9]], [1, 5, 0])])
def test_decode_rows_end_where_their_lengths_say_and_later_rows_are_left_alone(
    device, lengths, best
):
    logits = torch.arange(9.0, device=device).expand(4, 9)
    buffer = torch.full((4, 2), 77, dtype=torch.int32, device=device)
    kernelcut.top_k_per_row_decode(logits, 2, ints(lengths, device), buffer[:, :1], 3, 0, 1, 1)
    assert buffer.T.tolist() == [[*best, 77], [77] * 4]


@pytest.mark.parametrize("clean", [True, False])
@pytest.mark.parametrize("next_n", [1, 4])
@pytest.mark.parametrize("paged", [True, False])
def test_a_later_key_with_the_largest_logit_is_never_selected(device, clean, next_n, paged):
    # Every key is better than all before it, and the cache goes on past the sequence's 100.
    draws = Draws(32, 128, device)
    rising = torch.arange(1.0, 129, device=device)
    ends = range(101 - next_n, 101)
    if paged:
        inputs = draws.paged([128], next_n, page=128)
        inputs.lengths.fill_(100)
        inputs.kv_cache.flatten(1)[:, -512:] = rising.view(torch.uint8)
        keys = inputs.kv_cache.flatten(1)[:, :-512]
    else:
        inputs = draws.contiguous(128, [0] * next_n, ends)
        inputs.scale.copy_(rising)
        keys = inputs.k
    for operand in (inputs.q, keys):
        operand.view(torch.float8_e4m3fn).fill_(1)
    inputs.weights.fill_(1)
    logits = inputs.logits(clean)
    if not clean:
        logits.masked_fill_(~inputs.expected().valid(), INF)

    wanted = [list(range(end - 8, end)) for end in ends]
    assert inputs.top_k_of(logits, 8).tolist() == wanted
    assert inputs.indexer_topk(8).tolist() == wanted


@pytest.mark.parametrize(("rows", "keys"), [(50, 300), (9, 6)])
def test_without_ranges_the_keys_are_one_causal_sequence(device, rows, keys):
    ends = [max(0, keys - rows + row + 1) for row in range(rows)]
    inputs = Draws(64, 128, device).contiguous(keys, [0] * rows, ends)
    indices = kernelcut.indexer_topk(*inputs.arguments[:3], topk=4)
    assert torch.equal(indices, inputs.top_k_of(inputs.logits(), 4))


@pytest.mark.parametrize("paged", [True, False])
def test_scratch_stops_growing_with_the_rows_and_chunks_change_no_index(device, paged):
    # Rows see few keys but have room for many, so the logits are large and quick to make.
    room, draws = 1 << 18, Draws(8, 32, device, exact=True)

    def scratch_for(rows):
        if paged:
            inputs = draws.paged([40 + row % 50 for row in range(rows // 3)], next_n=3)
            q, cache, weights, lengths, table = inputs.arguments
            table = torch.nn.functional.pad(table, (0, room // 64 - table.shape[1]))
            indices = kernelcut.indexer_topk(
                q, cache, weights, topk=16, context_lens=lengths, block_table=table
            )
        else:
            inputs = draws.contiguous(700, range(rows), range(90, 90 + rows))
            q, (k, scale), *rest = inputs.arguments
            k = torch.nn.functional.pad(k.view(torch.uint8), (0, 0, 0, room - 700)).view(k.dtype)
            scale = torch.nn.functional.pad(scale, (0, room - 700))
            indices = kernelcut.indexer_topk(q, (k, scale), *rest, 16)
        used = _C.last_scratch_bytes()
        assert inputs.wrong_with_indices(indices) == []
        return used

    assert scratch_for(6) == 6 * room * 4
    assert scratch_for(150) == scratch_for(600) <= 128 << 20


def test_max_seqlen_k_narrows_the_scratch(device):
    inputs = Draws(32, 128, device, exact=True).contiguous(3000, [0, 2900], [96, 2990])
    indices = kernelcut.indexer_topk(*inputs.arguments, 16, max_seqlen_k=96)
    assert _C.last_scratch_bytes() == 2 * 96 * 4
    assert inputs.wrong_with_indices(indices) == []
