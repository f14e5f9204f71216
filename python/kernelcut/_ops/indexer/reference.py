"""The indexer in float64, in plain torch. It takes the arguments of the extension's functions."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

_SCALE_BYTES = 4
_DOTS_AT_ONCE = 1 << 22


class Scores(NamedTuple):
    """Row m of ``logits`` counts from column ``starts[m]`` up to ``ends[m]``."""

    logits: Tensor
    starts: Tensor
    ends: Tensor

    def valid(self) -> Tensor:
        columns = torch.arange(self.logits.shape[1], device=self.logits.device)
        return (self.starts[:, None] <= columns) & (columns < self.ends[:, None])

    def cleaned(self) -> Tensor:
        return self.logits.where(self.valid(), -torch.inf)

    def from_start(self, width: int) -> Scores:
        """With each row's first key in column 0."""
        columns = self.starts[:, None] + torch.arange(width, device=self.logits.device)
        padded = torch.nn.functional.pad(self.logits, (0, 1))
        logits = padded.gather(1, columns.clamp(0, self.logits.shape[1]))
        lengths = (self.ends - self.starts).clamp(0, width)
        return Scores(logits, torch.zeros_like(lengths), lengths)

    def top_k(self, k: int) -> Tensor:
        """Indices from each row's start, ascending and then -1. A tie goes to the earlier key."""
        scores = self.from_start(max(k, self.logits.shape[1]))
        best = scores.cleaned().argsort(dim=1, descending=True, stable=True)[:, :k].sort().values
        return best.where(best < scores.ends[:, None], -1).int()


def _logits(q: Tensor, k: Tensor, scale: Tensor, weights: Tensor) -> Tensor:
    keys = k.double().T
    rows = max(1, _DOTS_AT_ONCE // max(1, q.shape[1] * len(k)))
    parts = [
        ((queries.double() @ keys).relu() * row_weights.double()[..., None]).sum(1)
        for queries, row_weights in zip(
            torch.split(q, rows), torch.split(weights, rows), strict=True
        )
    ]
    return torch.cat(parts) * scale.double().flatten()


def decode_ends(lengths: Tensor, next_n: int) -> Tensor:
    """Where each row's keys end, from a length for each sequence or for each row."""
    if lengths.dim() == 1:
        lengths = lengths[:, None] + torch.arange(1 - next_n, 1, device=lengths.device)
    return lengths.flatten().clamp(min=0)


def contiguous_scores(
    q: Tensor, k: Tensor, scale: Tensor, weights: Tensor, starts: Tensor | None, ends: Tensor | None
) -> Scores:
    if starts is None or ends is None:
        ends = decode_ends(torch.tensor([len(k)], device=q.device), len(q))
        starts = torch.zeros_like(ends)
    return Scores(_logits(q, k, scale, weights), starts, ends)


def split_pages(kv_cache: Tensor) -> tuple[Tensor, Tensor]:
    """The bytes of each page's keys, and of its scales."""
    page_size, dim = kv_cache.shape[1], kv_cache.shape[-1] - _SCALE_BYTES
    pages = kv_cache.flatten(1).view(torch.uint8)
    return pages[:, : page_size * dim], pages[:, page_size * dim :]


def paged_scores(
    q: Tensor, kv_cache: Tensor, weights: Tensor, lengths: Tensor, block_table: Tensor, width: int
) -> Scores:
    batch, next_n, _, dim = q.shape
    ends = decode_ends(lengths, next_n)
    logits = torch.zeros(batch * next_n, width, dtype=torch.float64, device=q.device)
    key_bytes, scale_bytes = split_pages(kv_cache)
    for sequence in range(batch):
        rows = slice(sequence * next_n, (sequence + 1) * next_n)
        length = int(ends[rows].max())
        pages = block_table[sequence, : -(-length // kv_cache.shape[1])]
        k = key_bytes[pages].view(q.dtype).view(-1, dim)[:length]
        scale = scale_bytes[pages].view(torch.float32).flatten()[:length]
        logits[rows, :length] = _logits(q[sequence], k, scale, weights[rows])
    return Scores(logits, torch.zeros_like(ends), ends)
