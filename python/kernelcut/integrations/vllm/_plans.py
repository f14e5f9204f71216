"""Plans each step once for all the layers of a builder, so that shared pages are read once."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from kernelcut._ops.plan.api import get_scheduler_metadata, plan_words
from kernelcut.integrations.vllm import _common as common


class StepPlanner:
    def __init__(
        self, kv_cache_spec: Any, impls: list[Any], vllm_config: Any, device: torch.device
    ) -> None:
        self._spec = kv_cache_spec
        self._heads = max(impl.num_heads for impl in impls)
        windows = [getattr(impl, "window", None) for impl in impls]
        self._window = None if None in windows else (max(filter(None, windows)) - 1, 0)
        # A graph may pad its batch with a sequence for each of its tokens.
        most_tokens = vllm_config.compilation_config.max_cudagraph_capture_size or 0
        most = max(vllm_config.scheduler_config.max_num_seqs + 1, most_tokens)
        # A replayed graph reads the address that it was captured with.
        self._kept = torch.zeros(plan_words(most), dtype=torch.int32, device=device)

    def plan(self, step: Any) -> Tensor | None:
        """``step`` is a builder's metadata. A batch too large for any graph gets a new tensor."""
        sequences = len(step.seq_lens)
        if sequences < 2 or common.num_splits() == 1:
            return None
        return get_scheduler_metadata(
            sequences,
            step.max_query_len,
            step.max_seq_len,
            self._heads,
            self._spec.num_kv_heads,
            self._spec.head_size,
            step.seq_lens,
            self._spec.dtype,
            cu_seqlens_q=step.query_start_loc,
            page_size=self._spec.block_size,
            window_size=self._window,
            block_table=step.block_table,
            out=self._kept if plan_words(sequences) <= len(self._kept) else None,
        )
