"""Writes new K and V to a paged cache, with the signature of vLLM's ``reshape_and_cache_flash``."""

from __future__ import annotations

import torch
from torch import Tensor

from kernelcut import _C
from kernelcut._ops import registration
from kernelcut._ops.cache import reference
from kernelcut._runtime.routing import current_router

_NAMED_DTYPES = {
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
}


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

    An FP8 cache stores ``key / k_scale``, saturated, so ``k_scale`` is attention's ``k_descale``.
    A scale broadcasts to [len(slot_mapping), KV heads]. ``kv_cache_dtype`` says what a uint8 cache
    holds: "fp8" or "fp8_e4m3", or "fp8_e5m2".
    """
    if not torch.compiler.is_compiling():
        _write(key, value, key_cache, value_cache, slot_mapping, kv_cache_dtype, k_scale, v_scale)
        return
    if (value is None) != (value_cache is None):
        raise ValueError("value and value_cache must both be tensors, or both be None")
    # One op for each, since inductor would copy a whole cache that shares the other's storage.
    _op(key, key_cache, slot_mapping, kv_cache_dtype, k_scale, False)
    if value is not None:
        _op(value, value_cache, slot_mapping, kv_cache_dtype, v_scale, True)


reshape_and_cache_flash = reshape_and_cache  # vLLM's name for it


def _typed(name: str, cache: Tensor, kv_cache_dtype: str) -> Tensor:
    """A cache as the dtype that it holds."""
    if not isinstance(cache, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor; got {type(cache).__name__}")
    if kv_cache_dtype not in ("auto", *_NAMED_DTYPES):
        names = ", ".join(_NAMED_DTYPES)
        raise ValueError(f"kv_cache_dtype must be one of auto, {names}; got {kv_cache_dtype!r}")
    dtype = _NAMED_DTYPES.get(kv_cache_dtype, cache.dtype)
    if cache.dtype == torch.uint8 and dtype.is_floating_point and dtype.itemsize == 1:
        return cache.view(dtype)
    if cache.dtype != dtype or dtype == torch.uint8:
        raise TypeError(
            f"kv_cache_dtype must name what {name} holds, which is {cache.dtype}; "
            f"got {kv_cache_dtype!r}"
        )
    return cache


def _write(
    key: Tensor,
    value: Tensor | None,
    key_cache: Tensor,
    value_cache: Tensor | None,
    slots: Tensor,
    kv_cache_dtype: str,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
) -> None:
    key_cache = _typed("key_cache", key_cache, kv_cache_dtype)
    if value_cache is not None:
        value_cache = _typed("value_cache", value_cache, kv_cache_dtype)
    router = current_router.get()
    result = _C.cache_write(router, key, value, key_cache, value_cache, slots, k_scale, v_scale)
    if result is NotImplemented:
        reference.write(key, key_cache, slots, k_scale)
        if value is not None and value_cache is not None:
            reference.write(value, value_cache, slots, v_scale)


def _write_one(
    rows: Tensor,
    cache: Tensor,
    slots: Tensor,
    kv_cache_dtype: str,
    scale: Tensor | None,
    is_value: bool,
) -> None:
    try:
        _write(rows, None, cache, None, slots, kv_cache_dtype, scale, None)
    except (TypeError, ValueError) as error:
        if is_value:  # which the extension took for keys
            error.args = (str(error).replace("key", "value").replace("k_scale", "v_scale"),)
        raise


_op = registration.define(
    "reshape_and_cache(Tensor rows, Tensor(a!) cache, Tensor slot_mapping, str kv_cache_dtype, "
    "Tensor? scale, bool is_value) -> ()",
    _write_one,
)
