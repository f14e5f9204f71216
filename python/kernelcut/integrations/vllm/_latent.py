"""The backend of MLA layers.

Sequences with few queries attend over the cache's own rows. For the others vLLM expands the rows
into keys and values, a chunk of the context at a time.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonBackend,
    MLACommonDecodeMetadata,
    MLACommonImpl,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend

from kernelcut._ops.attention.api import flash_attn_varlen_func
from kernelcut.integrations.vllm import _common as common
from kernelcut.integrations.vllm._latent_cache import LatentCache, Query

# A larger max_seqlen_q asks for the prefill kernel. Either kernel takes any number of queries, so
# a build needs only decode over the cache's rows, and only prefill over expanded ones.
_DECODE_QUERIES = 8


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


class ExpandedPrefill(MLAPrefillBackend):
    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    def supports_out(self) -> bool:
        return True

    def run_prefill_new_tokens(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        return_softmax_lse: bool,
        out: Tensor | None = None,
        output_scale: Tensor | None = None,
    ) -> Any:
        batch = self._prefill_metadata
        return self._attend(
            batch,
            q=q,
            k=k,
            v=v,
            cu_seqlens_k=batch.query_start_loc,
            causal=True,
            return_softmax_lse=return_softmax_lse,
            out=out,
            output_scale=output_scale,
        )

    def run_prefill_context_chunk(
        self, chunk: Any, q: Tensor, k: Tensor, v: Tensor, out: Tensor | None = None
    ) -> Any:
        return self._attend(
            chunk, q=q, k=k, v=v, cu_seqlens_k=chunk.cu_seq_lens, return_softmax_lse=True, out=out
        )

    def _attend(self, queries: Any, **call: Any) -> Any:
        return flash_attn_varlen_func(
            cu_seqlens_q=queries.query_start_loc,
            max_seqlen_q=max(queries.max_query_len, _DECODE_QUERIES + 1),
            max_seqlen_k=len(call["k"]),
            softmax_scale=self.scale,
            num_splits=common.num_splits(),
            **call,
        )


@dataclass
class Decodes(MLACommonDecodeMetadata):
    query_start_loc: Tensor
    max_query_len: int
    max_seq_len: int


class LatentBatchBuilder(MLACommonMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    query_len_support = QueryLenSupport.VARLEN
    supports_non_causal_multi_token_decode = True
    # Up to here, reading the rows as they are costs less than expanding the whole context.
    reorder_batch_threshold = 128

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        super().__init__(
            kv_cache_spec, layer_names, vllm_config, device, supports_dcp_with_varlen=True
        )
        if vllm_config.attention_config.mla_prefill_backend is None:
            layer = vllm_config.compilation_config.static_forward_context[layer_names[0]]
            self._prefill_backend = ExpandedPrefill(
                num_heads=layer.num_heads,
                scale=layer.scale,
                kv_lora_rank=layer.kv_lora_rank,
                qk_nope_head_dim=layer.qk_nope_head_dim,
                qk_rope_head_dim=layer.qk_rope_head_dim,
                v_head_dim=layer.v_head_dim,
                vllm_config=vllm_config,
            )

    @staticmethod
    def determine_prefill_query_data_type(vllm_config: Any, model_dtype: torch.dtype) -> Any:
        return model_dtype

    def _build_decode(
        self,
        block_table_tensor: Tensor,
        seq_lens_device: Tensor,
        max_seq_len: int,
        query_start_loc_device: Tensor,
        max_query_len: int,
        dcp_tot_seq_lens_device: Tensor | None,
        **unused: object,
    ) -> Decodes:
        return Decodes(
            block_table=block_table_tensor,
            seq_lens=seq_lens_device,
            dcp_tot_seq_lens=dcp_tot_seq_lens_device,
            query_start_loc=query_start_loc_device,
            max_query_len=max_query_len,
            max_seq_len=max_seq_len,
        )


class KernelcutLatentImpl(LatentCache, MLACommonImpl):
    can_return_lse_for_decode = True
    supports_dcp = True

    def __init__(self, **layer: Any) -> None:
        options = ("alibi_slopes", "sliding_window", "logits_soft_cap")
        common.refuse_options("in an MLA layer", **{name: layer[name] for name in options})
        MLACommonImpl.__init__(self, **layer)
        self.supports_quant_query_input = False
        absorbed = self.absorbed_call() | {"causal": True}
        if self.dcp_world_size > 1:
            absorbed |= common.context_parallel_call(self.dcp_world_size)
        expanded = common.ask(
            op="prefill",
            head_dim=(self.qk_head_dim, self.v_head_dim),
            paged=False,
            causal=True,
            return_softmax_lse=True,
        )
        common.require(common.ask(op="decode", **absorbed), expanded)
        self._has_absorbed_prefill = common.is_built(common.ask(op="prefill", **absorbed))

    def fused_output_quant_supported(self, quant_key: object) -> bool:
        return False

    def forward_mqa(
        self, q: Query, kv_c_and_k_pe_cache: Tensor, attn_metadata: Any, layer: Any
    ) -> tuple[Tensor, Tensor | None]:
        decodes = attn_metadata.decode
        call = self.operands(q, kv_c_and_k_pe_cache, layer)
        if decodes.dcp_tot_seq_lens is not None:
            call |= {
                "cp_world_size": self.dcp_world_size,
                "cp_rank": self.dcp_rank,
                "cp_tot_seqused_k": decodes.dcp_tot_seq_lens,
            }
        longest = decodes.max_query_len
        result = flash_attn_varlen_func(
            **call,
            cu_seqlens_q=decodes.query_start_loc,
            max_seqlen_q=longest if self._has_absorbed_prefill else min(longest, _DECODE_QUERIES),
            seqused_k=decodes.seq_lens,
            max_seqlen_k=decodes.max_seq_len,
            block_table=decodes.block_table,
            softmax_scale=self.scale,
            causal=attn_metadata.causal,
            num_splits=common.num_splits(),
            return_softmax_lse=self.need_to_return_lse_for_decode,
        )
        return (result[0], result[1].T) if self.need_to_return_lse_for_decode else (result, None)
