"""Where a KV cache keeps each sequence's tokens. Nothing here copies it or waits for a GPU."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

NOWHERE = -1  # a slot that is not written, and a page that the CPU refuses to read


@dataclass(frozen=True)
class CacheLayout:
    """[pages, page size, heads, dim] caches. With no table, sequence i owns page i."""

    k: Tensor
    v: Tensor
    table: Tensor | None

    @property
    def capacity(self) -> int:
        return self.k.shape[1] * (1 if self.table is None else self.table.shape[1])

    def slots(self, sequences: Tensor, positions: Tensor) -> Tensor:
        return self._addresses(sequences, positions, self.k.shape[1], 1)

    def without_first(self, skipped: Tensor) -> CacheLayout:
        """The same memory in pages of one token, with each sequence's first tokens left out."""
        (pages, page_size), (page_step, token_step) = self.k.shape[:2], _steps(self.k)
        if _steps(self.v) != (page_step, token_step):
            raise ValueError(
                "v_cache must be laid out like k_cache when cache_leftpad is given; "
                f"got strides {list(self.v.stride())} and {list(self.k.stride())}"
            )
        count = (pages - 1) * page_step + (page_size - 1) * token_step + 1

        def by_token(cache: Tensor) -> Tensor:
            unit = cache.stride(1) // token_step if token_step else cache.stride(0)
            return cache.as_strided((count, 1, *cache.shape[2:]), (unit, unit, *cache.stride()[2:]))

        sequences = torch.arange(len(skipped), device=skipped.device)[:, None]
        positions = skipped[:, None] + torch.arange(self.capacity, device=skipped.device)
        table = self._addresses(sequences, positions, page_step, token_step).int()
        return CacheLayout(by_token(self.k), by_token(self.v), table)

    def _addresses(
        self, sequences: Tensor, positions: Tensor, page_step: int, token_step: int
    ) -> Tensor:
        page_count, page_size = self.k.shape[:2]
        inside = positions.clamp(0, self.capacity - 1)
        pages = sequences if self.table is None else self.table[sequences, inside // page_size]
        addresses = pages.long() * page_step + inside % page_size * token_step
        valid = (inside == positions) & (pages >= 0) & (pages < page_count)
        return torch.where(valid, addresses, NOWHERE)


def _steps(cache: Tensor) -> tuple[int, int]:
    """The strides of pages and of tokens, in the largest unit that divides both."""
    page, token = (cache.stride(dim) if cache.shape[dim] > 1 else 0 for dim in (0, 1))
    unit, rest = page, token
    while rest:  # math.gcd cannot take torch.compile's symbolic sizes
        unit, rest = rest, unit % rest
    return (page // unit, token // unit) if unit else (0, 0)
