"""Attention kernels, compiled for the shapes that a deployment needs and no others."""

from importlib import import_module
from typing import TYPE_CHECKING

# Loaded on first use, so that planning needs neither torch nor the extension.
_EXPORTS = {
    "_ops.attention.api": (
        "fa_version_unsupported_reason",
        "flash_attn_varlen_func",
        "is_fa_version_supported",
    ),
    "_ops.cache.api": ("reshape_and_cache", "reshape_and_cache_flash"),
    "_runtime.errors": ("KernelNotBuiltError",),
    "_ops.indexer.api": (
        "fp8_fp4_mqa_logits",
        "fp8_fp4_paged_mqa_logits",
        "fp8_mqa_logits",
        "fp8_paged_mqa_logits",
        "get_paged_mqa_logits_metadata",
        "indexer_topk",
        "top_k_per_row_decode",
        "top_k_per_row_prefill",
    ),
    "_runtime.manifest": ("manifest",),
    "_ops.merge.state": ("AttentionState",),
    "_ops.merge.api": ("merge_attn_states", "merge_states"),
    "_ops.plan.api": ("get_scheduler_metadata",),
    "_runtime.routing": ("use_backend",),
    "_ops.scaled_cache.api": (
        "concat_and_cache_mla",
        "cp_gather_and_upconvert_fp8_kv_cache",
        "cp_gather_indexer_k_quant_cache",
        "dequantize_and_gather_k_cache",
        "indexer_k_quant_and_cache",
        "quantize_and_insert_k_cache",
    ),
    "_ops.sparse.api": ("sparse_attention",),
    "_runtime.supports": ("supports",),
}
_SUBMODULES = ("compat", "distributed", "integrations")
_MODULE_OF = {name: module for module, names in _EXPORTS.items() for name in names}

if TYPE_CHECKING:
    from kernelcut import compat as compat, distributed as distributed, integrations as integrations
    from kernelcut._ops.attention.api import (
        fa_version_unsupported_reason as fa_version_unsupported_reason,
        flash_attn_varlen_func as flash_attn_varlen_func,
        is_fa_version_supported as is_fa_version_supported,
    )
    from kernelcut._ops.cache.api import (
        reshape_and_cache as reshape_and_cache,
        reshape_and_cache_flash as reshape_and_cache_flash,
    )
    from kernelcut._ops.indexer.api import (
        fp8_fp4_mqa_logits as fp8_fp4_mqa_logits,
        fp8_fp4_paged_mqa_logits as fp8_fp4_paged_mqa_logits,
        fp8_mqa_logits as fp8_mqa_logits,
        fp8_paged_mqa_logits as fp8_paged_mqa_logits,
        get_paged_mqa_logits_metadata as get_paged_mqa_logits_metadata,
        indexer_topk as indexer_topk,
        top_k_per_row_decode as top_k_per_row_decode,
        top_k_per_row_prefill as top_k_per_row_prefill,
    )
    from kernelcut._ops.merge.api import (
        merge_attn_states as merge_attn_states,
        merge_states as merge_states,
    )
    from kernelcut._ops.merge.state import AttentionState as AttentionState
    from kernelcut._ops.plan.api import get_scheduler_metadata as get_scheduler_metadata
    from kernelcut._ops.scaled_cache.api import (
        concat_and_cache_mla as concat_and_cache_mla,
        cp_gather_and_upconvert_fp8_kv_cache as cp_gather_and_upconvert_fp8_kv_cache,
        cp_gather_indexer_k_quant_cache as cp_gather_indexer_k_quant_cache,
        dequantize_and_gather_k_cache as dequantize_and_gather_k_cache,
        indexer_k_quant_and_cache as indexer_k_quant_and_cache,
        quantize_and_insert_k_cache as quantize_and_insert_k_cache,
    )
    from kernelcut._ops.sparse.api import sparse_attention as sparse_attention
    from kernelcut._runtime.errors import KernelNotBuiltError as KernelNotBuiltError
    from kernelcut._runtime.manifest import manifest as manifest
    from kernelcut._runtime.routing import use_backend as use_backend
    from kernelcut._runtime.supports import supports as supports

    __version__: str
else:
    __all__ = sorted(_MODULE_OF)

    def __getattr__(name: str) -> object:
        if name == "__version__":
            return import_module("importlib.metadata").version(__name__)
        if name in (*_SUBMODULES, "_C"):
            return import_module(f"{__name__}.{name}")
        if name not in _MODULE_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
