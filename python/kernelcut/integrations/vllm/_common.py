"""What the dense, latent and sparse backends share."""

from __future__ import annotations

from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm import envs
from vllm.v1.attention.backend import AttentionBackend, MultipleOf

PAGE_STEP = 16

# vLLM holds a quantised cache as bytes, and names its dtype apart.
FP8_CACHES = {
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}
_PLAIN_CACHES = {"float16": torch.float16, "bfloat16": torch.bfloat16}


class Backend(AttentionBackend):
    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes: ClassVar[list[str]] = ["auto", *_PLAIN_CACHES, *FP8_CACHES]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"  # vLLM looks the name up among its slots

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: object = None) -> list[Any]:
        return [MultipleOf(PAGE_STEP)]

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return True  # each layer asks the install, whose refusal says more

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True


def num_splits() -> int:
    return 1 if envs.VLLM_BATCH_INVARIANT else 0


def cache_dtype(name: str) -> torch.dtype:
    """While a model is built, its dtype is torch's default."""
    return (FP8_CACHES | _PLAIN_CACHES).get(name, torch.get_default_dtype())


def typed_cache(cache: Tensor, name: str) -> Tensor:
    return cache.view(FP8_CACHES[name]) if name in FP8_CACHES else cache


def layers_named(names: list[str], vllm_config: Any) -> list[Any]:
    return [vllm_config.compilation_config.static_forward_context[name] for name in names]


def refuse_options(where: str, **options: object) -> None:
    for name, value in options.items():
        if value is not None:
            raise ValueError(f"kernelcut does not implement {name} {where}")
