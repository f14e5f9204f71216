"""The cache of an MLA layer, dense or sparse: a row for each token, of its latent and its rope."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from kernelcut._ops.scaled_cache.api import concat_and_cache_mla
from kernelcut.integrations.vllm import _common as common, _ranks as ranks

SCALED_ROWS = "fp8_ds_mla"  # rows of 656 bytes, which hold their own descales
SCALED_DIMS = 512, 64  # of such a row's latent and its rope, which is zeros if the model has none

Query = Tensor | tuple[Tensor, Tensor]  # whole, or its latent part and its rope part


class LatentCache:
    """A part of both impls."""

    kv_cache_dtype: str
    kv_lora_rank: int
    qk_rope_head_dim: int
    sinks: Tensor | None  # the parameter itself, whose values are loaded later

    def summary(self, kind: str) -> str:
        traits = {
            f"a latent of {self.kv_lora_rank} and a rope of {self.qk_rope_head_dim}": True,
            "sinks": self.sinks is not None,
            f"cache {self.kv_cache_dtype}": self.kv_cache_dtype != "auto",
        }
        return f"{kind} with {', '.join(filter(traits.get, traits))}"

    def absorbed_call(self) -> dict[str, Any]:
        """The arguments of ``ask`` for attention over the cache's own rows."""
        latent, rope = self.kv_lora_rank, self.qk_rope_head_dim
        is_scaled = self.kv_cache_dtype == SCALED_ROWS
        if is_scaled:
            rope = rope or SCALED_DIMS[1]
            if (latent, rope) != SCALED_DIMS:
                raise ValueError(f"{SCALED_ROWS} cannot hold the rows of {self.summary('MLA')}")
        if shared_out := ranks.features(ranks.count_for(self)):
            common.refuse_options("under decode context parallelism", sinks=self.sinks)
        return shared_out | {
            "kv": common.cache_dtype("fp8" if is_scaled else self.kv_cache_dtype),
            "head_dim": (latent + rope, latent),
            "q_v": True if rope else None,
            "scaled_rows": is_scaled,
            "s_aux": self.sinks,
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
