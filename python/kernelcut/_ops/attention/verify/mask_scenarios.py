"""The trials of the masks. Keys that a mask hides from every query hold NaN."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Generator, Tensor

from kernelcut._ops.attention.verify.calls import Call, Scenario
from kernelcut._ops.attention.verify.edits import lengths_of, poison_keys, setting
from kernelcut._ops.attention.verify.trials import Dims, Edit, Lengths, Trial

_LENGTHS: dict[str, Lengths] = {
    "prefill": ((36, 400), (21, 9), (0, 5), (16, 128)),
    "decode": ((8, 388), (5, 2), (0, 5), (1, 128)),
}
_GPU_LENGTHS: dict[str, Lengths] = {
    "prefill": ((700, 900), (16, 6000), (1, 2000), (130, 130)),
    "decode": ((8, 9000), (1, 3000), (3, 700), (1, 1)),
}
_HOLE = 100, 270  # no range reaches these keys, which span whole tiles and parts of others


def trials(op: str) -> Iterator[Trial]:
    paged = Scenario(_LENGTHS[op], heads=(4, 2), layout=16)
    packed, causal = replace(paged, layout="packed"), replace(paged, causal=True)
    large = replace(causal, lengths=_GPU_LENGTHS[op], heads=(8, 2), layout=64)

    def trial(name: str, scenario: Scenario, *edits: Edit) -> Trial:
        return Trial(name, Dims.FULL, scenario, scenario.lengths == large.lengths, edits)

    def in_every_manner(name: str, scenario: Scenario, *edits: Edit) -> Trial:
        return replace(trial(name, scenario, *edits), manners="all")

    yield trial("causal chunks of 128", causal, partial(_chunks, 128))
    yield trial("chunks of 35", replace(packed, poison=True), partial(_chunks, 35))
    yield trial("chunks of 1", replace(paged, sinks=True), partial(_chunks, 1))
    windowed = replace(paged, window=(40, 3), num_splits=3)
    yield trial("a window in chunks of 192", windowed, partial(_chunks, 192))
    yield trial("many chunks", large, partial(_chunks, 256))

    by_sequence = partial(_causal_by_sequence, torch.int32)
    yield trial("causal by sequence", replace(packed, poison=True), by_sequence)
    by_flag = partial(_causal_by_sequence, torch.bool)
    yield trial("causal by sequence, in a window", replace(causal, window=(90, 4)), by_flag)

    yield trial("one range", replace(packed, poison=True), partial(ranges_around_a_hole, 1))
    yield in_every_manner("four ranges", paged, partial(ranges_around_a_hole, 4))
    yield trial(
        "three causal ranges", replace(causal, num_splits=3), partial(ranges_around_a_hole, 3)
    )
    yield trial("spans among causal rows", packed, _spans)
    yield trial("many spans", replace(large, causal=False), _spans)

    yield trial("a tree of drafts", causal, partial(_mask, 16, torch.bool, False))
    yield trial(
        "a boolean mask", replace(packed, poison=True), partial(_mask, 400, torch.bool, False)
    )
    yield in_every_manner("a boolean mask by head", paged, partial(_mask, 131, torch.bool, True))
    yield trial("a bias by head", packed, partial(_mask, 512, torch.bfloat16, True))
    capped = replace(paged, softcap=3.0, alibi=True, sinks=True, num_splits=2)
    yield trial("a bias after softcap", capped, partial(_mask, 259, torch.float32, False))
    yield trial("one row of bias", causal, partial(_mask, 77, torch.float16, True), _one_mask_row)
    yield trial("a bias by sequence", packed, partial(_mask_by_sequence, torch.bfloat16, True))
    yield trial("padding by sequence", paged, partial(_mask_by_sequence, torch.bool, False))
    for dtype in (torch.float32, torch.bfloat16):
        lowest = partial(_lowest_bias, dtype)
        yield trial(f"rows of the lowest {dtype}", replace(paged, num_splits=2), lowest)
    yield trial("endless sinks", replace(causal, sinks=True), _endless_sinks)
    yield trial("a long tree", large, partial(_mask, 16, torch.bool, False))
    yield trial("a long bias", large, partial(_mask, 1000, torch.bfloat16, True))

    yield trial("rank 1 of 3", replace(causal, sinks=True), partial(interleaved, 3, 1))
    banded = replace(packed, window=(150, 2), alibi=True)
    yield trial("rank 0 of 2", banded, partial(interleaved, 2, 0))
    yield trial("rank 3 of 4", large, partial(interleaved, 4, 3))

    together = (
        partial(ranges_around_a_hole, 4),
        partial(_mask, 300, torch.float32, True),
        by_sequence,
    )
    yield replace(
        trial(
            "all masks", replace(paged, window=(200, 9)), *together, setting(attention_chunk=350)
        ),
        manners="graph",
    )


def _uniform(generator: Generator, *shape: int) -> Tensor:
    return torch.rand(shape, generator=generator, device=generator.device)


def _poison_range(call: Call, sequence: int, first: int, end: int) -> None:
    poison_keys(call, sequence, torch.arange(first, max(first, end), device=call["k"].device))


def _chunks(size: int, call: Call, _: Generator) -> None:
    call["attention_chunk"] = size
    for sequence, (queries, keys) in enumerate(lengths_of(call)):
        _poison_range(call, sequence, 0, (keys - queries) // size * size)


def _causal_by_sequence(dtype: torch.dtype, call: Call, _: Generator) -> None:
    """The first sequence gets the opposite of ``causal``."""
    sequences = torch.arange(len(call["cu_seqlens_q"]) - 1, device=call["q"].device)
    call["dynamic_causal"] = ((sequences % 2 == 0) != call["causal"]).to(dtype)


def ranges_around_a_hole(count: int, call: Call, generator: Generator) -> None:
    """They overlap, are empty or pass the end, and lie on either side of a hole."""
    shape = len(call["q"]), count
    before_hole = _uniform(generator, *shape, 1) < 0.5
    bounds = _uniform(generator, *shape, 2).sort().values
    ranges = torch.where(before_hole, bounds * _HOLE[0], _HOLE[1] + bounds * 200).int()
    ranges[2::5, 0, 1] = ranges[2::5, 0, 0]
    ranges[0, -1] = ranges.new_tensor([_HOLE[1], torch.iinfo(torch.int32).max])
    ranges[1, -1] = ranges.new_tensor([0, _HOLE[0]])
    call["key_ranges"] = ranges
    for sequence, (_, keys) in enumerate(lengths_of(call)):
        _poison_range(call, sequence, _HOLE[0], min(_HOLE[1], keys))


def _spans(call: Call, _: Generator) -> None:
    """As for images: a causal prefix, and for some rows the span around them."""
    ranges = call["cu_seqlens_q"].new_zeros(len(call["q"]), 2, 2)
    positions = [p for queries, keys in lengths_of(call) for p in range(keys - queries, keys)]
    position = ranges.new_tensor(positions).clamp(min=-1)
    span = position.clamp(min=0) // 48
    used = ranges[: len(position)]
    used[:, 0, 1] = position + 1
    used[:, 1, 0], used[:, 1, 1] = 48 * span, 48 * (span + span % 2)
    call["key_ranges"] = ranges


def _mask(width: int, dtype: torch.dtype, by_head: bool, call: Call, generator: Generator) -> None:
    """Hides scattered keys from each row, every fifth column from all, and all from one row."""
    shape = (*call["q"].shape[: 1 + by_head], width)
    seen = _uniform(generator, *shape) < 0.6
    seen[..., 3::5] = seen[2] = False
    bias = (6 * _uniform(generator, *shape) - 3).masked_fill(~seen, -math.inf)
    call["attn_mask"] = seen if dtype == torch.bool else bias.to(dtype)
    for sequence, (_, keys) in enumerate(lengths_of(call)):
        hidden = torch.arange(keys - width + 3, keys, 5, device=seen.device)
        poison_keys(call, sequence, hidden[hidden >= 0])


def _mask_by_sequence(dtype: torch.dtype, whole: bool, call: Call, generator: Generator) -> None:
    """[batch, heads, queries, keys] if it is ``whole``, and else [batch, 1, 1, keys]."""
    rows = (call["q"].size(1), call["max_seqlen_q"]) if whole else (1, 1)
    drawn = _uniform(generator, len(call["cu_seqlens_q"]) - 1, *rows, 390)
    bias = (6 * drawn - 3).masked_fill(drawn < 0.3, -math.inf)
    call["attn_mask"] = drawn >= 0.3 if dtype == torch.bool else bias.to(dtype)


def _lowest_bias(dtype: torch.dtype, call: Call, generator: Generator) -> None:
    """Every other row sees all its keys through such a bias, which its LSE must then equal."""
    seen = _uniform(generator, len(call["q"]), 400) < 0.5
    seen[::2] = False
    mask = torch.zeros_like(seen, dtype=dtype).masked_fill(~seen, torch.finfo(dtype).min)
    mask[2::4] *= 0.8
    call["attn_mask"] = mask


def _endless_sinks(call: Call, _: Generator) -> None:
    call["s_aux"] = call["s_aux"].float()
    call["s_aux"][:3] = call["s_aux"].new_tensor([math.inf, 3e38, -math.inf])


def _one_mask_row(call: Call, _: Generator) -> None:
    call["attn_mask"] = call["attn_mask"][0].expand(call["attn_mask"].shape)


def interleaved(ranks: int, rank: int, call: Call, _: Generator) -> None:
    """The call's keys become one rank's share of longer sequences."""
    totals = [
        max((keys - 1) * ranks + rank + 1 + sequence % ranks, 0)
        for sequence, (_, keys) in enumerate(lengths_of(call))
    ]
    call["cp_tot_seqused_k"] = call["cu_seqlens_q"].new_tensor(totals)
    call |= {"cp_world_size": ranks, "cp_rank": rank}
