"""Writes new K and V to a paged cache, with the signature of vLLM's ``reshape_and_cache_flash``."""

from __future__ import annotations

import torch
from torch import Tensor

from kernelcut import _C
from kernelcut._ops.cache import reference
from kernelcut._ops.registration import Arguments, define_call, is_traced
from kernelcut._runtime.dtypes import LARGEST
from kernelcut._runtime.routing import current_router
from kernelcut.codegen.families.cache.arguments import WRITE

_NAMED_DTYPES = {
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "int8": torch.int8,
    "int8_per_token_head": torch.int8,
    "fp8_per_token_head": torch.float8_e4m3fn,
    "nvfp4": torch.uint8,
}
_SCALE_CACHES = {"k_scale": "k_scale_cache", "v_scale": "v_scale_cache"}
_NAMES = ("auto", *_NAMED_DTYPES)


def reshape_and_cache(
    key: Tensor,
    value: Tensor | None,
    key_cache: Tensor,
    value_cache: Tensor | None,
    slot_mapping: Tensor,
    kv_cache_dtype: str = "auto",
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> None:
    """Writes ``key`` and ``value`` [tokens, KV heads, dim] to [pages, page size, KV heads, dim].

    Token i goes to slot ``slot_mapping[i]``, which is its page times the page size plus its place
    in the page. A negative slot skips the token. ``value`` and ``value_cache`` may both be None.

    A quantised cache stores ``key / k_scale``, saturated, so ``k_scale`` is attention's
    ``k_descale``. A scale broadcasts to [len(slot_mapping), KV heads]. If it is fp32 [pages, page
    size, KV heads] instead, the write works out each token's scale and stores it there.

    ``kv_cache_dtype`` says what a uint8 cache holds: "fp8" or "fp8_e4m3", "fp8_e5m2", "int8", or
    "nvfp4", whose rows have 9 bytes for each 16 dims.
    """
    if kv_cache_dtype not in _NAMES:
        raise ValueError(
            f"kv_cache_dtype must be one of {', '.join(_NAMES)}; got {kv_cache_dtype!r}"
        )
    shared = {"slot_mapping": slot_mapping, "kv_cache_dtype": _NAMES.index(kv_cache_dtype)}
    keys = {"key": key, "key_cache": key_cache, _scale_name("k_scale", k_scale): k_scale}
    values = {"value": value, "value_cache": value_cache, _scale_name("v_scale", v_scale): v_scale}
    if not is_traced():
        _write({**keys, **values, **shared})
        return
    if (value is None) != (value_cache is None):
        raise ValueError("value and value_cache must both be tensors, or both be None")
    # One op for each, since inductor would copy a whole cache that shares the other's storage.
    _op({**keys, **shared})
    if value is not None:
        _op({**values, **shared})


reshape_and_cache_flash = reshape_and_cache  # vLLM's name for it


def _scale_name(name: str, scale: object) -> str:
    return _SCALE_CACHES[name] if isinstance(scale, Tensor) and scale.dim() == 3 else name


def _typed(name: str, cache: Tensor, kv_cache_dtype: str) -> Tensor:
    """A cache as the dtype that it holds."""
    if not isinstance(cache, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor; got {type(cache).__name__}")
    dtype = _NAMED_DTYPES.get(kv_cache_dtype, cache.dtype)
    if cache.dtype == torch.uint8 and dtype in LARGEST and kv_cache_dtype != "auto":
        return cache if dtype == torch.uint8 else cache.view(dtype)  # a new view forgets its base
    if cache.dtype != dtype or dtype == torch.uint8:
        raise TypeError(
            f"kv_cache_dtype must name what {name} holds, which is {cache.dtype}; "
            f"got {kv_cache_dtype!r}"
        )
    return cache


def _write(call: Arguments) -> None:
    caches = [name for name in ("key_cache", "value_cache") if call.get(name) is not None]
    for name in caches:
        call[name] = _typed(name, call[name], _NAMES[call["kv_cache_dtype"]])
    if _C.cache_write(current_router.get(), call) is not NotImplemented:
        return
    for source, cache, scale in (
        ("key", "key_cache", "k_scale"),
        ("value", "value_cache", "v_scale"),
    ):
        if cache in caches:
            scales = (
                call.get(scale) if call.get(scale) is not None else call.get(_SCALE_CACHES[scale])
            )
            reference.write(call[source], call[cache], call["slot_mapping"], scales)


_op = define_call(WRITE, _write)
