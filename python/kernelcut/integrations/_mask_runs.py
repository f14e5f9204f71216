"""Turns any boolean mask into sequences that the kernels serve without a mask.

Consecutive queries form a run, and a run is a sequence with its own list of keys. In a *stair*
run each query sees one more key than the one before, less the oldest once a window is full: that
is causal attention. In a *flat* run every query sees the same keys. A query that follows neither
pattern is a run of its own, so every mask has an exact answer, and the usual ones need few runs.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

_BREAK, _STAIR, _FLAT = range(3)
_MASK_ELEMENTS_AT_ONCE = 1 << 25  # counting widens each to 8 bytes


@dataclass(frozen=True)
class Pass:
    """One call. The runs that another pass serves have no keys in it, and so give zeros."""

    key_counts: Tensor
    window: tuple[int, int] | None


@dataclass(frozen=True)
class Runs:
    cu_seqlens_q: Tensor  # over the flattened [batch, queries]
    longest: int
    passes: list[Pass]
    batch_rows: Tensor  # [runs]
    keys: Tensor | None  # [runs, most keys]; None when run i sees a prefix of batch row i


def find_runs(mask: Tensor) -> Runs:
    """``mask`` is [batch, queries, keys]. A single query needs no host sync."""
    batch, queries, _ = mask.shape
    if queries == 1:
        rows = torch.arange(batch + 1, dtype=torch.int32, device=mask.device)
        visible_first = mask[:, 0].byte().argsort(descending=True, stable=True)
        counts = mask[:, 0].sum(-1, dtype=torch.int32)
        return Runs(rows, 1, [Pass(counts, None)], rows[:-1], visible_first.int())

    link, last, widest = _links(mask)
    before = link.roll(1)
    starts_run = (link == _BREAK) | ((link != before) & (before != _BREAK))
    starts = starts_run.nonzero()[:, 0]
    offsets = torch.cat([starts, starts.new_full((1,), len(link))])

    # A run's keys are those of its first query, and the newest of each later one.
    seen = mask[starts // queries, starts % queries]
    has_keys = last >= 0
    seen[(starts_run.cumsum(0) - 1)[has_keys], last[has_keys]] = True
    keys, counts = _listed(seen)

    lengths, kinds = offsets.diff(), link[offsets[1:] - 1]
    stair, flat = ((lengths > 1) & (kinds == kind) for kind in (_STAIR, _FLAT))
    causal = (max(widest - 1, 0), 0)
    if not stair.any():
        passes = [Pass(counts, None)]
    elif not flat.any():
        passes = [Pass(counts, causal)]
    else:
        passes = [Pass(counts * ~flat, causal), Pass(counts * flat, None)]

    is_prefix = len(starts) == batch and bool((keys.amax(-1) < counts.clamp(min=1)).all())
    batch_rows = (starts // queries).int()
    return Runs(offsets.int(), int(lengths.max()), passes, batch_rows, None if is_prefix else keys)


def _links(mask: Tensor) -> tuple[Tensor, Tensor, int]:
    """How each query follows the one before, its last key or -1, and the most keys any sees."""
    batch, queries, keys = mask.shape
    step = max(1, _MASK_ELEMENTS_AT_ONCE // (batch * keys))
    parts = []
    for start in range(0, queries, step):
        rows = mask[:, start : start + step]
        earlier = torch.arange(start - 1, start - 1 + rows.shape[1], device=mask.device)
        ends = rows.byte().argmax(-1), keys - 1 - rows.flip(-1).byte().argmax(-1)
        parts.append(torch.stack([rows.sum(-1), *ends, (rows ^ mask[:, earlier]).sum(-1)]))
    count, first, last, changed = torch.cat(parts, dim=-1).flatten(1)
    last = torch.where(count > 0, last, -1)

    widest = int(count.max())
    slid = (changed == 2) & (count == widest) & (count.roll(1) == widest) & (first > first.roll(1))
    stair = (last > last.roll(1)) & ((changed == 1) | slid)
    # Masks align bottom-right, so queries without keys may lead a stair.
    stair |= (changed == 0) & (count == 0)
    link = torch.where(stair, _STAIR, torch.where(changed == 0, _FLAT, _BREAK))
    link[::queries] = _BREAK
    return link, last, widest


def _listed(seen: Tensor) -> tuple[Tensor, Tensor]:
    """The indices of each row's true entries, padded with zeros, and their counts."""
    row, index = seen.nonzero().unbind(1)
    counts = row.bincount(minlength=len(seen))
    listed = torch.zeros(len(seen), max(int(counts.max()), 1), dtype=torch.int32, device=row.device)
    place = torch.arange(len(row), device=row.device) - (counts.cumsum(0) - counts)[row]
    listed[row, place] = index.int()
    return listed, counts.int()
