"""Where a KV cache keeps each sequence's tokens. Nothing here copies it or waits for a GPU."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

NOWHERE = -1  # a page that is not written, and that the CPU refuses to read


@dataclass  # torch 2.10 cannot trace a property of a named tuple
class CacheLayout:
    """[pages, page size, heads, dim] caches. With no table, sequence i owns page i."""

    k: Tensor
    v: Tensor
    table: Tensor | None

    @property
    def capacity(self) -> int:
        return self.k.shape[1] * (1 if self.table is None else self.table.shape[1])

    def addresses(
        self, sequences: Tensor, positions: Tensor, page_step: int, token_step: int
    ) -> Tensor:
        """Each token's page and place, weighted by the steps, or else NOWHERE."""
        page_count, page_size = self.k.shape[:2]
        inside = positions.clamp(0, self.capacity - 1)
        pages = sequences if self.table is None else self.table[sequences, inside // page_size]
        addresses = pages.long() * page_step + inside % page_size * token_step
        valid = (inside == positions) & (pages >= 0) & (pages < page_count)
        return torch.where(valid, addresses, NOWHERE)
