"""The backend of MLA layers.

Sequences with few queries attend over the cache's own rows. For the others vLLM expands the rows
into keys and values, a chunk of the context at a time.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonBackend,
    MLACommonDecodeMetadata,
    MLACommonImpl,
    MLACommonMetadata,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.v1.attention.backend import AttentionCGSupport

from kernelcut._ops.attention.api import flash_attn_varlen_func
from kernelcut.integrations.vllm import _common as common, _expanded as expanded, _ranks as ranks
from kernelcut.integrations.vllm._key_ranges import Queries
from kernelcut.integrations.vllm._latent_cache import LatentCache, Query
from kernelcut.integrations.vllm._needs import Needs, ask, is_built
from kernelcut.integrations.vllm._plans import StepPlanner


class KernelcutLatentBackend(common.Backend, MLACommonBackend):
    # vLLM views every quantised latent cache as e4m3.
    supported_kv_cache_dtypes: ClassVar[list[str]] = [
        name for name in common.Backend.supported_kv_cache_dtypes if name != "fp8_e5m2"
    ]

    @staticmethod
    def get_impl_cls() -> type[KernelcutLatentImpl]:
        return KernelcutLatentImpl

    @staticmethod
    def get_builder_cls() -> type[LatentBatchBuilder]:
        return LatentBatchBuilder


class LatentBatch(MLACommonMetadata):
    def __post_init__(self) -> None:
        """vLLM would refuse here the head dims that its own kernels lack."""


@dataclass
class Decodes(MLACommonDecodeMetadata):
    query_start_loc: Tensor
    max_query_len: int
    max_seq_len: int
    scheduler_metadata: Tensor | None = None
    local_keys: ranks.LocalKeys | None = None  # under decode context parallelism


class LatentBatchBuilder(MLACommonMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    query_len_support = QueryLenSupport.VARLEN
    supports_non_causal_multi_token_decode = True

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        layers = common.layers_named(layer_names, vllm_config)
        expanded.take_over_prompts(layers, vllm_config)
        self.reorder_batch_threshold = expanded.ABSORBED_QUERIES
        if not all(layer.impl.expands_prompts for layer in layers):
            self.reorder_batch_threshold = vllm_config.scheduler_config.max_num_batched_tokens
        super().__init__(
            kv_cache_spec,
            layer_names,
            vllm_config,
            device,
            metadata_cls=LatentBatch,
            supports_dcp_with_varlen=True,
        )
        self._local_keys = self._planner = None
        if share := ranks.Share.of(kv_cache_spec, vllm_config):
            self._local_keys = ranks.LocalKeysBuilder(share, [None], vllm_config, device)
        else:
            impls = [layer.impl for layer in layers]
            self._planner = StepPlanner(kv_cache_spec, impls, vllm_config, device)

    @staticmethod
    def determine_prefill_query_data_type(vllm_config: Any, model_dtype: torch.dtype) -> Any:
        return model_dtype

    def _build_decode(
        self,
        block_table_tensor: Tensor,
        seq_lens_device: Tensor,
        max_seq_len: int,
        query_start_loc_cpu: Tensor,
        query_start_loc_device: Tensor,
        num_decode_tokens: int,
        max_query_len: int,
        dcp_tot_seq_lens_device: Tensor | None,
    ) -> Decodes:
        decodes = Decodes(
            block_table=block_table_tensor,
            seq_lens=seq_lens_device,
            dcp_tot_seq_lens=dcp_tot_seq_lens_device,
            query_start_loc=query_start_loc_device,
            max_query_len=max_query_len,
            max_seq_len=max_seq_len,
        )
        if self._local_keys and dcp_tot_seq_lens_device is not None:
            queries = Queries(num_decode_tokens, query_start_loc_device, dcp_tot_seq_lens_device)
            decodes.local_keys = self._local_keys.build(
                queries, max_query_len, True, seq_lens_device
            )
        if self._planner:
            decodes.scheduler_metadata = self._planner.plan(decodes)
        return decodes


class KernelcutLatentImpl(LatentCache, MLACommonImpl):
    can_return_lse_for_decode = True
    supports_dcp = True
    supports_mtp_with_cp_non_trivial_interleave_size = True
    supports_pcp = False

    def __init__(self, sinks: Tensor | None = None, **layer: Any) -> None:
        options = ("alibi_slopes", "sliding_window", "logits_soft_cap")
        common.refuse_options("in an MLA layer", **{name: layer[name] for name in options})
        MLACommonImpl.__init__(self, **layer)
        self.supports_quant_query_input = False
        self.sinks, self._num_splits = sinks, common.num_splits()
        # The expanded form rounds in other places than the absorbed one, and takes no sinks.
        self.expands_prompts = not envs.VLLM_BATCH_INVARIANT and sinks is None

        absorbed = self.absorbed_call() | {"causal": True}
        decode, prefill = (ask(op=op, **absorbed) for op in ("decode", "prefill"))
        self._has_absorbed_prefill = is_built(prefill)
        required = [decode, expanded.ask_for_expanded(self)] if self.expands_prompts else [decode]
        self.needs = Needs(self.summary("MLA"), required, [prefill])
        self.needs.enforce()

    def forward_mqa(
        self, q: Query, kv_c_and_k_pe_cache: Tensor, attn_metadata: Any, layer: Any
    ) -> tuple[Tensor, Tensor | None]:
        decodes = attn_metadata.decode
        masks = {"causal": attn_metadata.causal}
        call = self.operands(q, kv_c_and_k_pe_cache, layer) | {"seqused_k": decodes.seq_lens}
        call |= decodes.local_keys.arguments(masks, None) if decodes.local_keys else masks
        longest = decodes.max_query_len
        if not self._has_absorbed_prefill:
            longest = min(longest, expanded.DECODE_QUERIES)
        result = flash_attn_varlen_func(
            **call,
            cu_seqlens_q=decodes.query_start_loc,
            max_seqlen_q=longest,
            max_seqlen_k=decodes.max_seq_len,
            block_table=decodes.block_table,
            scheduler_metadata=decodes.scheduler_metadata,
            softmax_scale=self.scale,
            s_aux=self.sinks,
            num_splits=self._num_splits,
            return_softmax_lse=self.need_to_return_lse_for_decode,
        )
        return (result[0], result[1].T) if self.need_to_return_lse_for_decode else (result, None)
