"""Prompts of MLA layers, for which vLLM expands the cache's rows into keys and values."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend

from kernelcut._ops.attention.api import flash_attn_varlen_func
from kernelcut._runtime.supports import Support
from kernelcut.integrations.vllm import _common as common
from kernelcut.integrations.vllm._needs import ask

# A larger max_seqlen_q asks for the prefill kernel. Either kernel takes any number of queries, so
# a build needs only decode over the cache's rows, and only prefill over expanded ones.
DECODE_QUERIES = 8
# Up to here, reading the rows as they are costs less than expanding the whole context.
ABSORBED_QUERIES = 128


def ask_for_expanded(impl: Any) -> Support:
    dims = impl.qk_head_dim, impl.v_head_dim
    return ask(op="prefill", head_dim=dims, paged=False, causal=True, return_softmax_lse=True)


def take_over_prompts(layers: list[Any], vllm_config: Any) -> None:
    """vLLM gives each layer a backend for prompts, which stays only if the user named it."""
    if vllm_config.attention_config.mla_prefill_backend is not None:
        return
    for layer in layers:
        if (stock := layer.prefill_backend) is not None:
            layer.prefill_backend = ExpandedPrefill(
                num_heads=stock.num_heads,
                scale=stock.scale,
                kv_lora_rank=stock.kv_lora_rank,
                qk_nope_head_dim=stock.qk_nope_head_dim,
                qk_rope_head_dim=stock.qk_rope_head_dim,
                v_head_dim=stock.v_head_dim,
                vllm_config=vllm_config,
            )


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
            max_seqlen_q=max(queries.max_query_len, DECODE_QUERIES + 1),
            max_seqlen_k=len(call["k"]),
            softmax_scale=self.scale,
            num_splits=common.num_splits(),
            **call,
        )
