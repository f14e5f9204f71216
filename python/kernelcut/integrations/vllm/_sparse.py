"""The backend of MLA layers in which an indexer chooses each token's keys."""

from __future__ import annotations

from typing import Any, ClassVar

from torch import Tensor
from vllm.model_executor.layers.attention.sparse_mla_attention import SharedTopkIndicesBuffer
from vllm.v1.attention.backend import MLAAttentionImpl

from kernelcut._ops.sparse.api import sparse_attention
from kernelcut.integrations.vllm import _common as common
from kernelcut.integrations.vllm._batch import Batch, BatchBuilder
from kernelcut.integrations.vllm._latent import KernelcutLatentBackend
from kernelcut.integrations.vllm._latent_cache import SCALED_ROWS, LatentCache, Query


class KernelcutSparseBackend(common.Backend):
    supported_kv_cache_dtypes: ClassVar[list[str]] = [
        *KernelcutLatentBackend.supported_kv_cache_dtypes,
        SCALED_ROWS,
    ]

    @staticmethod
    def get_impl_cls() -> type[KernelcutSparseImpl]:
        return KernelcutSparseImpl

    @staticmethod
    def get_builder_cls() -> type[BatchBuilder]:
        return BatchBuilder

    @classmethod
    def is_mla(cls) -> bool:
        return True

    @classmethod
    def is_sparse(cls) -> bool:
        return True


class KernelcutSparseImpl(LatentCache, MLAAttentionImpl, SharedTopkIndicesBuffer):
    is_sparse = True
    supports_dense_mha_prefill = False
    supports_pcp = False

    def __init__(self, **layer: Any) -> None:
        options = ("alibi_slopes", "sliding_window", "logits_soft_cap", "sinks")
        common.refuse_options("in a sparse layer", **{name: layer.get(name) for name in options})
        self.num_heads, self.num_kv_heads = layer["num_heads"], layer["num_kv_heads"]
        self.head_size, self.scale = layer["head_size"], float(layer["scale"])
        self.kv_lora_rank, self.qk_rope_head_dim = layer["kv_lora_rank"], layer["qk_rope_head_dim"]
        self.kv_cache_dtype = layer["kv_cache_dtype"]
        self.init_topk_indices_buffer(layer.get("indexer"), layer.get("topk_indices_buffer"))
        common.require(common.ask(op="sparse", **self.absorbed_call()))

    def record_logical_topk_ready(self) -> None:
        """The kernel takes the indexer's positions as they are, so nothing waits for them."""

    def fused_output_quant_supported(self, quant_key: object) -> bool:
        return False

    def forward_mqa(
        self, q: Query, kv_c_and_k_pe_cache: Tensor, attn_metadata: Batch, layer: Any
    ) -> tuple[Tensor, None]:
        call = self.operands(q, kv_c_and_k_pe_cache, layer)
        out = sparse_attention(
            **call,
            indices=self.topk_indices_buffer[: len(call["q"])],
            cu_seqlens_q=attn_metadata.query_start_loc,
            seqused_k=attn_metadata.seq_lens,
            block_table=attn_metadata.block_table,
            softmax_scale=self.scale,
            num_splits=common.num_splits(),
        )
        return out, None
