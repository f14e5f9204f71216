"""What the dense, latent and sparse backends share."""

from __future__ import annotations

from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionBackend, MultipleOf

from kernelcut._runtime.errors import KernelNotBuiltError
from kernelcut._runtime.supports import Support, supports

_PAGE_STEP = 16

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
        return [MultipleOf(_PAGE_STEP)]

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return True  # each layer asks the install, whose refusal says more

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


def ask(*, paged: bool, **call: Any) -> Support:
    """Whether the install serves a call of the model that is being built."""
    model: dict[str, Any] = {"q": torch.get_default_dtype(), "o": torch.get_default_dtype()}
    return supports(
        **model | call,
        page=_PAGE_STEP if paged else None,
        device=current_platform.device_type,
        num_splits=num_splits(),
    )


def is_built(answer: Support) -> bool:
    """Whether a kernel serves the call now, with no fallback."""
    return bool(answer) and answer.select is None


def require(*answers: Support) -> None:
    """Stops the start-up, before any weight is loaded, with all that a layer lacks."""
    refusals = [answer for answer in answers if not answer]
    for refusal in refusals:
        if refusal.select is None:
            raise ValueError(f"kernelcut cannot serve this model: {refusal.reason}")
    if refusals:
        select = "; ".join(dict.fromkeys(str(refusal.select) for refusal in refusals))
        reasons = "\n".join(refusal.reason for refusal in refusals)
        together = f'\nThe selector "{select}" adds them all.' if len(refusals) > 1 else ""
        raise KernelNotBuiltError(f"this model needs another kernel: {reasons}{together}", select)


def refuse_options(where: str, **options: object) -> None:
    for name, value in options.items():
        if value is not None:
            raise ValueError(f"kernelcut does not implement {name} {where}")


def context_parallel_call(ranks: int) -> dict[str, Any]:
    """What that adds to ``ask``. The kernels take the ranks to hold the tokens in turn."""
    size = get_current_vllm_config().parallel_config.cp_kv_cache_interleave_size
    if size != 1:
        raise ValueError(f"kernelcut needs --cp-kv-cache-interleave-size 1; got {size}")
    return {"cp_world_size": ranks, "cp_tot_seqused_k": True, "return_softmax_lse": True}
