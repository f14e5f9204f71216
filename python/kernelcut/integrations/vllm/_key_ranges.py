"""vLLM's masks as ``key_ranges``. Nothing here waits for the device."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from vllm.v1.attention.backends.utils import fill_mm_prefix_query_ranges


class Queries(NamedTuple):
    rows: int
    query_start_loc: Tensor
    seq_lens: Tensor

    def sequences_and_positions(self) -> tuple[Tensor, Tensor]:
        """A row that only pads a graph counts as part of the last sequence."""
        ends = self.query_start_loc[1:]
        rows = torch.arange(self.rows, dtype=torch.int32, device=ends.device)
        sequences = torch.searchsorted(ends, rows, right=True).clamp_(max=len(ends) - 1)
        return sequences, rows - ends[sequences] + self.seq_lens[sequences]


def _ranges(*bounds: Tensor) -> Tensor:
    return torch.stack(bounds, 1).clamp_(min=0).view(-1, len(bounds) // 2, 2)


def in_window(queries: Queries, causal: bool | Tensor, window: int | None) -> Tensor:
    """The one range of each query under causality, which may be by sequence, and a window."""
    sequences, positions = queries.sequences_and_positions()
    past, end = positions + 1, queries.seq_lens[sequences]
    first = torch.zeros_like(past)
    if window is not None:
        first, end = past - window, torch.minimum(end, positions + window)
    if isinstance(causal, Tensor):
        return _ranges(first, torch.where(causal[sequences].bool(), past, end))
    return _ranges(first, past if causal else end)


@dataclass
class ImageSpans:
    """A query inside an image sees all of that image, besides the keys up to its own."""

    positions: Tensor
    spans: Tensor  # [tokens, 2]: the first and the last key of each query's image, or -1
    _by_window: dict[tuple[int | None, bool], Tensor] = field(default_factory=dict)

    @staticmethod
    def of(step: Any, queries: Queries) -> ImageSpans | None:
        """``step`` is vLLM's CommonAttentionMetadata."""
        spans = np.full((queries.rows, 2), -1, np.int32)
        if not fill_mm_prefix_query_ranges(
            spans, step.mm_req_doc_ranges, step.query_start_loc_cpu, step.seq_lens_cpu_upper_bound
        ):
            return None
        _, positions = queries.sequences_and_positions()
        return ImageSpans(
            positions, torch.from_numpy(spans).to(positions.device, non_blocking=True)
        )

    def key_ranges(self, window: int | None, window_cuts_images: bool) -> Tensor:
        """Worked out once for all the layers that have the same window."""
        key = window, window_cuts_images
        if key not in self._by_window:
            past = self.positions + 1
            oldest = torch.zeros_like(past) if window is None else past - window
            first, last = self.spans.unbind(1)
            if window_cuts_images:
                first = torch.maximum(first, oldest)
            self._by_window[key] = _ranges(oldest, past, first, last + 1)
        return self._by_window[key]
