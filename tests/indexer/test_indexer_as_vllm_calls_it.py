"""vLLM's newer names for the indexer's calls, and the padded slots of its graphs."""

import pytest
import torch
from tensors import ints

import kernelcut
from kernelcut._ops.indexer.calls import Draws, top_k_in_ranges


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_contiguous_logits_start_at_each_rows_first_key(device, dtype):
    inputs = Draws(32, 128, device, exact=True).contiguous(200, [0, 130], [70, 200])
    q, *rest = inputs.arguments
    logits = kernelcut.fp8_fp4_mqa_logits((q, None), *rest, max_seqlen_k=70, logits_dtype=dtype)
    assert logits.equal(inputs.expected().from_start(70).logits.to(dtype))


@pytest.mark.parametrize("page", [2, 3, 8, 64])
def test_paged_logits_at_any_page_size(device, page):
    inputs = Draws(32, 128, device, exact=True).paged([[69, 70], [1, 2]], 2, page)
    logits = kernelcut.fp8_fp4_paged_mqa_logits(
        (inputs.q, None),
        inputs.kv_cache,
        inputs.weights,
        context_lens=inputs.lengths,
        block_tables=inputs.block_table,
        schedule_metadata=kernelcut.get_paged_mqa_logits_metadata(
            inputs.lengths, block_size=page, num_sms=132
        ),
        max_model_len=70,
    )
    assert inputs.wrong_with_logits(logits, clean=False) == []


def test_what_is_not_fp8_is_refused():
    q, *rest = Draws(32, 128, "cpu").contiguous(9, [0], [9]).arguments
    with pytest.raises(ValueError, match=r"q\[1\] must be None"):
        kernelcut.fp8_fp4_mqa_logits((q, torch.ones(1, 32).int()), *rest, 9)
    with pytest.raises(TypeError, match="q must be a pair"):
        kernelcut.fp8_fp4_mqa_logits(q, *rest, 9)
    with pytest.raises(TypeError, match="max_seqlen_k must be an integer"):
        kernelcut.fp8_fp4_mqa_logits((q, None), *rest, True)


def test_top_k_takes_vllms_keywords(device):
    logits = torch.tensor([[0.0, 5, 1, 4, 9]], device=device)
    indices = ints([[7, 7]], device)
    rest = {
        "raw_topk_indices": indices,
        "num_rows": 1,
        "stride0": 5,
        "stride1": 1,
        "topk_tokens": 2,
    }
    ranges = {"cu_seqlen_ks": ints([1], device), "cu_seqlen_ke": ints([4], device)}
    kernelcut.top_k_per_row_prefill(logits, **ranges, **rest)
    assert indices.tolist() == [[0, 2]]
    kernelcut.top_k_per_row_decode(logits, next_n=1, seq_lens=ints([5], device), **rest)
    assert indices.tolist() == [[1, 4]]
    sizes = {"numRows": 1, "stride0": 5, "stride1": 1, "topK": 2}
    starts, ends = ranges.values()
    kernelcut.top_k_per_row_prefill(
        logits, rowStarts=starts, rowEnds=ends, indices=indices, **sizes
    )
    assert indices.tolist() == [[0, 2]]
    with pytest.raises(TypeError, match="both of its names"):
        kernelcut.top_k_per_row_prefill(logits, **ranges, **rest, topK=2)


@pytest.mark.parametrize("lengths", [[-1, 3], [[-2, -1], [2, 3]]])
def test_a_length_of_minus_one_is_an_empty_row(device, lengths, monkeypatch):
    monkeypatch.setenv("KERNELCUT_CHECK", "1")
    inputs = Draws(32, 128, device).paged(lengths, 2)
    wanted = [[-1] * 4, [-1] * 4, [0, 1, -1, -1], [0, 1, 2, -1]]
    assert inputs.indexer_topk(4).tolist() == wanted
    assert inputs.top_k_of(inputs.logits(), 4).tolist() == wanted
    assert (inputs.logits()[:2] == -torch.inf).all()


def test_a_range_that_ends_before_it_starts_is_an_empty_row(device):
    logits, starts, ends = (
        torch.ones(2, 9, device=device),
        ints([0, 5], device),
        ints([-1, 4], device),
    )
    assert top_k_in_ranges(logits, starts, ends, 2).tolist() == [[-1, -1]] * 2
