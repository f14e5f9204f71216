"""The backend of decoder, encoder and cross-attention layers that have no latent cache."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.distributed.parallel_state import get_dcp_group
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionImpl, AttentionType

from kernelcut._ops.attention.api import flash_attn_varlen_func
from kernelcut._ops.cache.api import reshape_and_cache
from kernelcut.distributed import correct_attn_out
from kernelcut.integrations.vllm import _common as common
from kernelcut.integrations.vllm._batch import Batch, BatchBuilder
from kernelcut.integrations.vllm._dense_cache import NVFP4, TOKEN_SCALED, DenseCache


class KernelcutBackend(common.Backend):
    forward_includes_kv_cache_update = False
    supported_kv_cache_dtypes: ClassVar[list[str]] = [
        *common.Backend.supported_kv_cache_dtypes,
        *TOKEN_SCALED,
        NVFP4,
    ]

    @staticmethod
    def get_impl_cls() -> type[KernelcutImpl]:
        return KernelcutImpl

    @staticmethod
    def get_builder_cls() -> type[BatchBuilder]:
        return BatchBuilder

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        row_bytes = DenseCache(spec.kv_quant_mode.name.lower(), spec.head_size).row_bytes()
        return spec if row_bytes is None else replace(spec, state_content_bytes=row_bytes)

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in list(AttentionType)

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_mm_prefix(cls) -> bool:
        return True

    @classmethod
    def supports_rswa(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True


def has_fp8_tensor_cores() -> bool:
    """Those that the kernels use. Elsewhere an FP8 query would lose bits and gain no speed."""
    return bool(current_platform.is_cuda() and current_platform.is_device_capability(90))


class KernelcutImpl(AttentionImpl):
    can_return_lse_for_decode = True
    supports_dcp = True

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        self.num_heads, self.num_kv_heads = num_heads, num_kv_heads or num_heads
        self.head_size, self.scale = head_size, float(scale)
        self.kv_cache_dtype, self.attn_type = kv_cache_dtype, attn_type
        self.kv_sharing_target_layer_name = kv_sharing_target_layer_name
        self.sinks = sinks  # the parameter itself, whose values are loaded later
        self._window, self._cache = sliding_window, DenseCache(kv_cache_dtype, head_size)
        self._has_cache = attn_type not in (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)
        slopes = None if alibi_slopes is None else torch.tensor(alibi_slopes, dtype=torch.float32)
        self._options: dict[str, Any] = {
            "softmax_scale": self.scale,
            "softcap": logits_soft_cap,
            "alibi_slopes": slopes,
            # `causal` closes the right side.
            "window_size": None if sliding_window is None else (sliding_window - 1,) * 2,
            "num_splits": common.num_splits(),
        }

        call = self._widest_call()
        common.require(common.ask(**call))
        self.supports_quant_query_input = (
            call.get("kv") == torch.float8_e4m3fn
            and kv_cache_dtype not in TOKEN_SCALED
            and self.dcp_world_size == 1
            and has_fp8_tensor_cores()
            and common.is_built(common.ask(**call, q=torch.float8_e4m3fn))
        )

    def _widest_call(self) -> dict[str, Any]:
        """The arguments of ``ask`` for every feature that this layer may come to use."""
        call = {name: self._options[name] for name in ("softcap", "alibi_slopes", "window_size")}
        call |= {"head_dim": self.head_size, "s_aux": self.sinks, "paged": self._has_cache}
        if not self._has_cache:
            return call
        call |= self._cache.call() | {"causal": True}
        model = get_current_vllm_config().model_config
        if model is not None and (model.is_mm_prefix_lm or model.rswa_window is not None):
            call["key_ranges"] = True
        if model is not None and model.is_diffusion:
            call["dynamic_causal"] = True
        if self.dcp_world_size > 1:
            common.refuse_options(
                "under decode context parallelism",
                sinks=self.sinks,
                alibi_slopes=call["alibi_slopes"],
            )
            call |= common.context_parallel_call(self.dcp_world_size)
        return call

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if self._has_cache and kv_cache.numel():
            keys, values, k_scale, v_scale = self._cache.views(kv_cache, layer)
            holds = self.kv_cache_dtype
            reshape_and_cache(key, value, keys, values, slot_mapping, holds, k_scale, v_scale)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Batch | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise ValueError("kernelcut does not implement quantised output")
        if (batch := attn_metadata) is None:  # vLLM is measuring the model's memory
            return output.zero_()
        tokens = batch.num_actual_tokens
        call: dict[str, Any] = self._options | {
            "cu_seqlens_q": batch.query_start_loc,
            "max_seqlen_q": batch.max_query_len,
            "max_seqlen_k": batch.max_seq_len,
            "s_aux": self.sinks,
        }
        if self._has_cache:
            keys, values, k_descale, v_descale = self._cache.views(kv_cache, layer)
            call |= self._masks(layer, batch)
            call |= {
                "seqused_k": batch.seq_lens,
                "block_table": batch.block_table,
                "q_descale": layer._q_scale,
                "k_descale": k_descale,
                "v_descale": v_descale,
            }
        else:
            keys, values = key[:tokens], value[:tokens]
            call["cu_seqlens_k"] = batch.query_start_loc

        if self._has_cache and batch.dcp_local_seq_lens is not None:
            output[:tokens] = _across_ranks(query[:tokens], keys, values, batch, call)
        else:
            flash_attn_varlen_func(query[:tokens], keys, values, out=output[:tokens], **call)
        return output

    def _masks(self, layer: Any, batch: Batch) -> dict[str, Any]:
        if isinstance(batch.causal, Tensor):
            return {"dynamic_causal": batch.causal}
        if batch.key_ranges is not None:
            return {"key_ranges": batch.key_ranges, "causal": True, "window_size": None}
        if batch.image_spans is not None:
            ranges = batch.image_spans.key_ranges(
                self._window, layer.mm_prefix_clamp_sliding_window
            )
            return {"key_ranges": ranges, "window_size": None}
        return {"causal": batch.causal}


def _across_ranks(
    query: Tensor, keys: Tensor, values: Tensor, batch: Batch, call: dict[str, Any]
) -> Tensor:
    """Every rank's heads attend to this rank's keys, and each rank sums its own heads' parts."""
    group = get_dcp_group()
    call["seqused_k"] = batch.dcp_local_seq_lens
    out, lse = flash_attn_varlen_func(
        group.all_gather(query.contiguous(), dim=1),
        keys,
        values,
        **call,
        cp_world_size=group.world_size,
        cp_rank=group.rank_in_group,
        cp_tot_seqused_k=batch.seq_lens,
        return_softmax_lse=True,
    )
    lses = group.all_gather(lse.T.contiguous()[None], dim=0)
    terms, _ = correct_attn_out(out, lses, group.rank_in_group)
    summed: Tensor = group.reduce_scatter(terms, dim=1)
    return summed
