"""The backend of MLA layers in which an indexer chooses each token's keys.

A prompt that is no longer than the top-k sees all its keys, so it runs as in any MLA layer.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention import mla_attention
from vllm.model_executor.layers.attention.sparse_mla_attention import (
    SharedTopkIndicesBuffer,
    SparseMLACommonMetadata,
    SparseMLACommonMetadataBuilder,
)
from vllm.v1.attention.backend import AttentionCGSupport

from kernelcut._ops.sparse.api import sparse_attention
from kernelcut.integrations.vllm import _common as common, _expanded as expanded, _ranks as ranks
from kernelcut.integrations.vllm._latent import KernelcutLatentBackend
from kernelcut.integrations.vllm._latent_cache import SCALED_DIMS, SCALED_ROWS, LatentCache, Query
from kernelcut.integrations.vllm._needs import Needs, ask, is_built


class KernelcutSparseBackend(common.Backend):
    supported_kv_cache_dtypes: ClassVar[list[str]] = [
        *KernelcutLatentBackend.supported_kv_cache_dtypes,
        SCALED_ROWS,
    ]

    @staticmethod
    def get_impl_cls() -> type[KernelcutSparseImpl]:
        return KernelcutSparseImpl

    @staticmethod
    def get_builder_cls() -> type[SparseBatchBuilder]:
        return SparseBatchBuilder

    @classmethod
    def is_mla(cls) -> bool:
        return True

    @classmethod
    def is_sparse(cls) -> bool:
        return True


def _cache_dtype_of_layer(backend: Any, name: str) -> Any:
    """In a sparse layer, fp8 means the rows of 656 bytes that these models were trained for."""
    if not (issubclass(backend, KernelcutSparseBackend) and name in common.FP8_CACHES):
        return _stock_cache_dtype_of_layer(backend, name)
    model = get_current_vllm_config().model_config
    dims = mla_attention.get_mla_dims(model)
    fits = (dims.kv_lora_rank, dims.qk_rope_head_dim or SCALED_DIMS[1]) == SCALED_DIMS
    return SCALED_ROWS if fits and model.dtype == torch.bfloat16 else name


# vLLM decides this by the names of its own backends, and has no hook for another.
_stock_cache_dtype_of_layer = mla_attention._canonicalize_sparse_mla_kv_cache_dtype
mla_attention._canonicalize_sparse_mla_kv_cache_dtype = _cache_dtype_of_layer


@dataclass(kw_only=True)
class SparseBatch(SparseMLACommonMetadata):
    """It has every field of vLLM's own, because model classes read them too."""

    share: ranks.Share | None = None  # under decode context parallelism
    held_seq_lens: Tensor | None = None  # the keys of each sequence that this rank holds

    def __post_init__(self) -> None:
        """vLLM would refuse here the head dims that its own kernels lack."""


class SparseBatchBuilder(SparseMLACommonMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    metadata_cls = SparseBatch

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        expanded.take_over_prompts(common.layers_named(layer_names, vllm_config), vllm_config)
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._init_reorder_batch_threshold(
            expanded.ABSORBED_QUERIES, supports_spec_as_decode=True, supports_dcp_with_varlen=True
        )
        self._share = ranks.Share.of(kv_cache_spec, vllm_config)
        self.supports_draft_decode_metadata_update = self._share is None

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> SparseBatch:
        step = common_attn_metadata
        batch: SparseBatch = super().build(common_prefix_len, step, fast_build)
        batch.share = self._share
        batch.held_seq_lens = step.dcp_local_seq_lens if self._share else step.seq_lens
        return batch

    def update_draft_decode_metadata(self, metadata: SparseBatch) -> None:
        """The batch holds the very tensors that the drafter has advanced."""


class KernelcutSparseImpl(LatentCache, mla_attention.MLACommonBaseImpl, SharedTopkIndicesBuffer):
    is_sparse = True
    can_return_lse_for_decode = True
    supports_dcp = True
    supports_mtp_with_cp_non_trivial_interleave_size = True
    supports_pcp = False
    masked_mha_available = False
    _use_flashinfer_concat_mla_k = False

    def __init__(
        self,
        *,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        logits_soft_cap: float | None,
        attn_type: str,
        kv_sharing_target_layer_name: str | None,
        q_lora_rank: int | None,
        indexer: object = None,
        topk_indices_buffer: Tensor | None = None,
        index_group_builder: object = None,  # shares a conversion that the kernel does not need
        sinks: Tensor | None = None,
        **shape: Any,
    ) -> None:
        common.refuse_options(
            "in a sparse layer",
            alibi_slopes=alibi_slopes,
            sliding_window=sliding_window,
            logits_soft_cap=logits_soft_cap,
        )
        mla_attention.MLACommonBaseImpl.__init__(self, **shape)
        self.init_topk_indices_buffer(indexer, topk_indices_buffer)
        self.sinks, self._num_splits = sinks, common.num_splits()

        call = self.absorbed_call()
        # vLLM's own gather cannot leave out the zeros that stand for a rope.
        may_expand = self.qk_rope_head_dim or self.kv_cache_dtype != SCALED_ROWS
        # The expanded form rounds in other places than the sparse one, and takes no sinks.
        expands = may_expand and not envs.VLLM_BATCH_INVARIANT and sinks is None
        faster = [expanded.ask_for_expanded(self)] if expands else []
        self.supports_dense_mha_prefill = any(map(is_built, faster))
        for mask in ("cp_world_size", "cp_tot_seqused_k", "key_ranges"):  # the indices are the mask
            call.pop(mask, None)
        self.needs = Needs(self.summary("sparse MLA"), [ask(op="sparse", **call)], faster)
        self.needs.enforce()

    def record_logical_topk_ready(self) -> None:
        """The kernel takes the indexer's positions as they are, so nothing waits for them."""

    def forward_mqa(
        self, q: Query, kv_c_and_k_pe_cache: Tensor, attn_metadata: Any, layer: Any
    ) -> tuple[Tensor, Tensor | None]:
        batch, call = attn_metadata, self.operands(q, kv_c_and_k_pe_cache, layer)
        tokens, sequences = len(call["q"]), len(batch.query_start_loc) - 1
        if batch.num_prefills and tokens == batch.num_decode_tokens:  # the prompts ran expanded
            sequences = batch.num_decodes
        indices = self.topk_indices_buffer[:tokens]
        result = sparse_attention(
            **call,
            indices=batch.share.own(indices) if batch.share else indices,
            cu_seqlens_q=batch.query_start_loc[: sequences + 1],
            seqused_k=batch.held_seq_lens[:sequences],
            block_table=batch.block_table[:sequences],
            softmax_scale=self.scale,
            s_aux=self.sinks,
            num_splits=self._num_splits,
            return_softmax_lse=self.need_to_return_lse_for_decode,
        )
        return (result[0], result[1].T) if self.need_to_return_lse_for_decode else (result, None)
