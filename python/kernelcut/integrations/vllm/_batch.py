"""What vLLM says about one step, as the dense and sparse layers read it."""

from __future__ import annotations

from copy import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder

from kernelcut.integrations.vllm._key_ranges import ImageSpans, PrefixAndWindow


@dataclass
class Batch:
    """The names are vLLM's, whose layers read and replace some of the fields."""

    num_actual_tokens: int
    query_start_loc: Tensor
    max_query_len: int
    seq_lens: Tensor
    max_seq_len: int
    block_table: Tensor
    slot_mapping: Tensor
    causal: bool | Tensor = True
    dcp_local_seq_lens: Tensor | None = None  # under decode context parallelism
    image_spans: ImageSpans | None = None
    key_ranges: Tensor | None = None  # that every layer shares

    # A sparse layer sends what vLLM counts as decodes to its one kernel, so that is everything.
    num_prefills = 0
    prefill = None

    @property
    def num_decodes(self) -> int:
        return len(self.seq_lens)

    @property
    def num_decode_tokens(self) -> int:
        return self.num_actual_tokens


class BatchBuilder(AttentionMetadataBuilder):
    """The kernels schedule themselves on the device, so a step needs no plan."""

    _cudagraph_support = AttentionCGSupport.ALWAYS
    supports_update_block_table = True

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        ranks = vllm_config.parallel_config.decode_context_parallel_size
        self._keys_are_shared_out = ranks > 1 and kv_cache_spec.dcp_sharded
        self._prefix_and_window = None
        if (window := vllm_config.model_config.rswa_window) is not None:
            most_tokens = vllm_config.scheduler_config.max_num_batched_tokens
            self._prefix_and_window = PrefixAndWindow(window, most_tokens, device)
        # A drafter advances the lengths in place, which is enough when nothing derives from them.
        self.supports_draft_decode_metadata_update = ranks == 1 and window is None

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
        if self._keys_are_shared_out:
            batch.dcp_local_seq_lens = step.dcp_local_seq_lens[:sequences]
        if step.causal is True and step.mm_req_doc_ranges:
            batch.image_spans = ImageSpans.of(step)
        if step.causal is True and self._prefix_and_window:
            batch.key_ranges = self._prefix_and_window.key_ranges(step)
        return batch

    def update_block_table(self, metadata: Batch, blk_table: Tensor, slot_mapping: Tensor) -> Batch:
        batch = copy(metadata)  # with the attributes that vLLM's layers have added
        batch.block_table, batch.slot_mapping = blk_table[: len(batch.seq_lens)], slot_mapping
        return batch

    def update_draft_decode_metadata(self, metadata: Batch) -> None:
        """The batch holds the very tensors that the drafter has advanced."""
