"""What vLLM says about one step, as the dense layers read it."""

from __future__ import annotations

from copy import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder

from kernelcut.integrations.vllm import _common as common
from kernelcut.integrations.vllm._key_ranges import ImageSpans, Queries
from kernelcut.integrations.vllm._plans import StepPlanner
from kernelcut.integrations.vllm._ranks import LocalKeys, LocalKeysBuilder, Share


@dataclass
class Batch:
    """The first names are vLLM's, whose layers read and replace some of the fields."""

    num_actual_tokens: int
    query_start_loc: Tensor
    max_query_len: int
    seq_lens: Tensor
    max_seq_len: int
    block_table: Tensor
    slot_mapping: Tensor
    causal: bool | Tensor = True
    scheduler_metadata: Tensor | None = None
    local_keys: LocalKeys | None = None  # under decode context parallelism
    image_spans: ImageSpans | None = None


class BatchBuilder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.ALWAYS
    supports_update_block_table = True

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        impls = [each.impl for each in common.layers_named(layer_names, vllm_config)]
        self._local_keys = self._planner = None
        if share := Share.of(kv_cache_spec, vllm_config):
            windows = {impl.window for impl in impls}
            self._local_keys = LocalKeysBuilder(share, windows, vllm_config, device)
        elif all(impl.has_cache for impl in impls):
            self._planner = StepPlanner(kv_cache_spec, impls, vllm_config, device)
        # A drafter advances the lengths in place, which is enough when nothing derives from them.
        self.supports_draft_decode_metadata_update = share is None

    @classmethod
    def get_cudagraph_support(cls, vllm_config: Any, kv_cache_spec: Any) -> Any:
        if vllm_config.model_config.is_mm_prefix_lm:  # a step with images takes one more argument
            return AttentionCGSupport.UNIFORM_BATCH
        return cls._cudagraph_support

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Batch:
        step = common_attn_metadata
        sequences = len(step.query_start_loc) - 1
        batch = Batch(
            step.num_actual_tokens,
            step.query_start_loc,
            step.max_query_len,
            step.seq_lens[:sequences],
            step.max_seq_len,
            step.block_table_tensor[:sequences],
            step.slot_mapping,
            step.causal[:sequences] if isinstance(step.causal, Tensor) else step.causal,
        )
        queries = Queries(batch.num_actual_tokens, batch.query_start_loc, batch.seq_lens)
        if self._local_keys:
            lengths = step.dcp_local_seq_lens[:sequences]
            batch.local_keys = self._local_keys.build(
                queries, batch.max_query_len, batch.causal, lengths
            )
        if step.causal is True and step.mm_req_doc_ranges:
            batch.image_spans = ImageSpans.of(step, queries)
        batch.scheduler_metadata = self._plan(batch)
        return batch

    def _plan(self, batch: Batch) -> Tensor | None:
        return self._planner.plan(batch) if self._planner else None

    def update_block_table(self, metadata: Batch, blk_table: Tensor, slot_mapping: Tensor) -> Batch:
        batch = copy(metadata)  # with the attributes that vLLM's layers have added
        batch.block_table, batch.slot_mapping = blk_table[: len(batch.seq_lens)], slot_mapping
        batch.scheduler_metadata = self._plan(batch)
        return batch

    def update_draft_decode_metadata(self, metadata: Batch) -> None:
        """A drafter's graph may record this, and replay it on other batches with no ``build``."""
        metadata.scheduler_metadata = self._plan(metadata)
