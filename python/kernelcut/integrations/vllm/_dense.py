"""The backend of decoder, encoder and cross-attention layers that have no latent cache."""

from __future__ import annotations

import sys
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.distributed.parallel_state import get_dcp_group
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionImpl, AttentionType
from vllm.v1.kv_cache_layout import KVCacheLayout

from kernelcut._ops.attention.api import flash_attn_varlen_func
from kernelcut._ops.cache.api import reshape_and_cache
from kernelcut.distributed import correct_attn_out
from kernelcut.integrations.vllm import _common as common, _ranks as ranks
from kernelcut.integrations.vllm._batch import Batch, BatchBuilder
from kernelcut.integrations.vllm._dense_cache import NVFP4, TOKEN_SCALED, DenseCache, customize_spec
from kernelcut.integrations.vllm._needs import Needs, ask, is_built


class KernelcutBackend(common.Backend):
    forward_includes_kv_cache_update = False
    supports_kv_cache_update_bypass = True  # a model may write a plain or an FP8 cache itself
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
        return customize_spec(spec)

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in list(AttentionType)

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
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
    def supports_per_head_quant_scales(cls) -> bool:
        return True


class KernelcutNvfp4Backend(KernelcutBackend):
    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[Any, ...]:
        """A page must have no gaps."""
        return KVCacheLayout.LBHNC, KVCacheLayout.LBNHC, KVCacheLayout.BLHNC, KVCacheLayout.BLNHC


def has_fp8_tensor_cores() -> bool:
    """Those that the kernels use. Elsewhere an FP8 query would lose bits and gain no speed."""
    return bool(current_platform.is_cuda() and current_platform.is_device_capability(90))


class KernelcutImpl(AttentionImpl):
    can_return_lse_for_decode = True
    supports_dcp = True
    supports_mtp_with_cp_non_trivial_interleave_size = True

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
        # vLLM passes no size for V, which only the layer that is calling knows.
        head_size_v = getattr(sys._getframe(1).f_locals.get("self"), "head_size_v", head_size)
        if not KernelcutBackend.supports_kv_cache_dtype(kv_cache_dtype):  # some models never ask
            raise ValueError(f"kernelcut does not implement the KV cache dtype {kv_cache_dtype}")
        self.num_heads, self.num_kv_heads = num_heads, num_kv_heads or num_heads
        self.head_size, self.scale = head_size, float(scale)
        self.kv_cache_dtype, self.attn_type = kv_cache_dtype, attn_type
        self.kv_sharing_target_layer_name = kv_sharing_target_layer_name
        self.sinks = sinks  # the parameter itself, whose values are loaded later
        self.window = sliding_window
        self._cache = DenseCache.of(kv_cache_dtype, head_size, head_size_v)
        self._is_padded = self._cache.dims != (head_size, head_size_v)
        self.has_cache = attn_type not in (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)
        config = get_current_vllm_config()
        self._merges_all_to_all = config.parallel_config.dcp_comm_backend == "a2a"
        slopes = None if alibi_slopes is None else torch.tensor(alibi_slopes, dtype=torch.float32)
        self._options: dict[str, Any] = {
            "softmax_scale": self.scale,
            "softcap": logits_soft_cap,
            "alibi_slopes": slopes,
            # `causal` closes the right side.
            "window_size": None if sliding_window is None else (sliding_window - 1,) * 2,
            "num_splits": common.num_splits(),
        }

        call = self._widest_call(config.model_config)
        takes_fp8_queries = (
            call.get("kv") == torch.float8_e4m3fn
            and kv_cache_dtype not in TOKEN_SCALED
            and "cp_world_size" not in call
            and not self._is_padded
            and has_fp8_tensor_cores()
        )
        faster = [ask(**call, q=torch.float8_e4m3fn)] if takes_fp8_queries else []
        self.supports_quant_query_input = any(map(is_built, faster))
        self.needs = Needs(self._summary(head_size_v), [ask(**call)], faster)
        self.needs.enforce()

    def _widest_call(self, model: Any) -> dict[str, Any]:
        """The arguments of ``ask`` for every feature that this layer may come to use."""
        call = {name: self._options[name] for name in ("softcap", "alibi_slopes", "window_size")}
        call |= {"head_dim": self._cache.dims, "s_aux": self.sinks, "paged": self.has_cache}
        if not self.has_cache:
            return call
        call |= self._cache.call() | {"causal": True}
        if model is not None and model.is_mm_prefix_lm:
            call["key_ranges"] = True
        if model is not None and model.is_diffusion:
            call["dynamic_causal"] = True
        if shared_out := ranks.features(ranks.count_for(self)):
            slopes = call["alibi_slopes"]
            common.refuse_options("under decode context parallelism", alibi_slopes=slopes)
        return call | shared_out

    def _summary(self, head_size_v: int) -> str:
        dims = "/".join(map(str, dict.fromkeys((self.head_size, head_size_v))))
        traits = {
            f"head dim {dims}": True,
            f"window {self.window}": self.window is not None,
            "sinks": self.sinks is not None,
            f"cache {self.kv_cache_dtype}": self.has_cache and self.kv_cache_dtype != "auto",
        }
        return f"{self.attn_type} attention with {', '.join(filter(traits.get, traits))}"

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if self.has_cache and kv_cache.numel():
            if self._is_padded:
                key, value = map(_padded, (key, value), self._cache.dims)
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
        query, out = query[:tokens], output[:tokens]
        call: dict[str, Any] = self._options | {
            "cu_seqlens_q": batch.query_start_loc,
            "max_seqlen_q": batch.max_query_len,
            "max_seqlen_k": batch.max_seq_len,
            "s_aux": self.sinks,
        }
        if self.has_cache:
            keys, values, k_descale, v_descale = self._cache.views(kv_cache, layer)
            call |= {
                "seqused_k": batch.seq_lens,
                "block_table": batch.block_table,
                "scheduler_metadata": batch.scheduler_metadata,
                "q_descale": layer._q_scale,
                "k_descale": k_descale,
                "v_descale": v_descale,
            }
            masks = self._masks(layer, batch)
            call |= batch.local_keys.arguments(masks, self.window) if batch.local_keys else masks
        else:
            keys, values = map(_padded, (key[:tokens], value[:tokens]), self._cache.dims)
            call["cu_seqlens_k"] = batch.query_start_loc

        if self._is_padded:
            query = _padded(query, self._cache.dims[0])
        if self.has_cache and batch.local_keys:
            out.copy_(self._across_ranks(query, keys, values, call)[..., : out.shape[-1]])
        elif self._is_padded:
            out.copy_(flash_attn_varlen_func(query, keys, values, **call)[..., : out.shape[-1]])
        else:
            flash_attn_varlen_func(query, keys, values, out=out, **call)
        return output

    def _masks(self, layer: Any, batch: Batch) -> dict[str, Any]:
        if isinstance(batch.causal, Tensor):
            return {"dynamic_causal": batch.causal}
        if batch.image_spans is not None and layer.use_mm_prefix:
            ranges = batch.image_spans.key_ranges(self.window, layer.mm_prefix_clamp_sliding_window)
            return {"key_ranges": ranges, "window_size": None}
        return {"causal": batch.causal}

    def _across_ranks(
        self, query: Tensor, keys: Tensor, values: Tensor, call: dict[str, Any]
    ) -> Any:
        """Every rank's heads attend to this rank's keys, and each rank sums its own heads."""
        group = get_dcp_group()
        every_head = group.all_gather(query.contiguous(), dim=1)
        if self.sinks is not None:
            sinks = group.all_gather(self.sinks, dim=0)
            call["s_aux"] = None if group.rank_in_group else sinks  # so that they count once
        out, lse = flash_attn_varlen_func(every_head, keys, values, **call, return_softmax_lse=True)
        if self._merges_all_to_all:
            from vllm.v1.attention.ops.dcp import dcp_a2a_lse_reduce

            return dcp_a2a_lse_reduce(out, lse.T, group)
        lses = group.all_gather(lse.T.contiguous()[None], dim=0)
        terms, _ = correct_attn_out(out, lses, group.rank_in_group)
        return group.reduce_scatter(terms, dim=1)


def _padded(heads: Tensor, dim: int) -> Tensor:
    missing = dim - heads.shape[-1]
    return torch.nn.functional.pad(heads, (0, missing)) if missing else heads
