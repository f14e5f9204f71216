"""The cache of an MLA layer, dense or sparse: a row for each token, of its latent and its rope."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from kernelcut._ops.scaled_cache.api import concat_and_cache_mla
from kernelcut.integrations.vllm import _common as common

SCALED_ROWS = "fp8_ds_mla"  # rows of 656 bytes, which hold their own descales

Query = Tensor | tuple[Tensor, Tensor]  # whole, or its latent part and its rope part


class LatentCache:
    """A part of both impls."""

    kv_cache_dtype: str
    kv_lora_rank: int
    qk_rope_head_dim: int

    def absorbed_call(self) -> dict[str, Any]:
        """The arguments of ``ask`` for attention over the cache's own rows."""
        latent, rope = self.kv_lora_rank, self.qk_rope_head_dim
        name = "fp8" if self.kv_cache_dtype == SCALED_ROWS else self.kv_cache_dtype
        return {
            "kv": common.cache_dtype(name),
            "head_dim": (latent + rope, latent),
            "q_v": True if rope else None,
            "scaled_rows": self.kv_cache_dtype == SCALED_ROWS,
            "paged": True,
        }

    def operands(self, q: Query, cache: Tensor, layer: Any) -> dict[str, Any]:
        """The arguments that name the queries, the keys and the values."""
        width = self.kv_lora_rank
        q_latent, q_rope = q if isinstance(q, tuple) else (q[..., :width], q[..., width:])
        rows = common.typed_cache(cache, self.kv_cache_dtype).unsqueeze(2)
        if self.kv_cache_dtype == SCALED_ROWS:
            return {"q": q_rope, "q_v": q_latent, "k": rows, "v": rows}
        descales = {"k_descale": layer._k_scale, "v_descale": layer._k_scale}
        if not self.qk_rope_head_dim:
            return {"q": q_latent, "k": rows, "v": rows, **descales}
        latents, ropes = rows.tensor_split((width,), -1)
        return {"q": q_rope, "q_v": q_latent, "k": ropes, "v": latents, **descales}

    def do_kv_cache_update(
        self,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
        kv_cache_dtype: str,
        k_scale: Tensor,
        skip_scale: bool = False,  # a hint that k_scale is 1
    ) -> None:
        if kv_cache.numel():
            slots = slot_mapping.flatten()
            concat_and_cache_mla(
                kv_c_normed, k_pe.squeeze(1), kv_cache, slots, kv_cache_dtype, k_scale
            )
