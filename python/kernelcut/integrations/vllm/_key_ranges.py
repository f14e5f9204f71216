"""vLLM's masks that are neither causal nor a window, as ``key_ranges``.

A ``step`` is vLLM's CommonAttentionMetadata. Nothing here waits for the device.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.v1.attention.backends.utils import fill_mm_prefix_query_ranges


def _sequences_and_positions(step: Any) -> tuple[Tensor, Tensor]:
    """Of each query. A row that only pads a graph counts as part of the last sequence."""
    ends = step.query_start_loc[1:]
    rows = torch.arange(step.num_actual_tokens, dtype=torch.int32, device=ends.device)
    sequences = torch.searchsorted(ends, rows, right=True).clamp_(max=len(ends) - 1)
    return sequences, rows - ends[sequences] + step.seq_lens[sequences]


def _two_ranges(*bounds: Tensor) -> Tensor:
    return torch.stack(bounds, 1).clamp_(min=0).view(-1, 2, 2)


@dataclass
class ImageSpans:
    """A query inside an image sees all of that image, besides the keys up to its own."""

    positions: Tensor
    spans: Tensor  # [tokens, 2]: the first and the last key of each query's image, or -1
    _by_window: dict[tuple[int | None, bool], Tensor] = field(default_factory=dict)

    @staticmethod
    def of(step: Any) -> ImageSpans | None:
        spans = np.full((step.num_actual_tokens, 2), -1, np.int32)
        if not fill_mm_prefix_query_ranges(
            spans, step.mm_req_doc_ranges, step.query_start_loc_cpu, step.seq_lens_cpu_upper_bound
        ):
            return None
        _, positions = _sequences_and_positions(step)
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
            self._by_window[key] = _two_ranges(oldest, past, first, last + 1)
        return self._by_window[key]


class PrefixAndWindow:
    """A query sees its request's prompt, and a window of what was generated since."""

    def __init__(self, window: int, most_tokens: int, device: torch.device) -> None:
        self._window = window
        # A replayed graph reads the address that it was captured with.
        self._ranges = torch.zeros((most_tokens, 2, 2), dtype=torch.int32, device=device)

    def key_ranges(self, step: Any) -> Tensor:
        sequences, positions = _sequences_and_positions(step)
        past = positions + 1
        prefix = past  # vLLM gives no prompt lengths for the steps that it captures
        if step.rswa_prefix_lens is not None:
            prefix = step.rswa_prefix_lens.to(past, non_blocking=True)[sequences]
        ranges = _two_ranges(torch.zeros_like(past), prefix, past - self._window, past)
        return self._ranges[: len(ranges)].copy_(ranges)
