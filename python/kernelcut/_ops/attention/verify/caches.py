"""Turns a call's 16-bit K and V into a cache of a dtype that only caches have."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from kernelcut._ops.cache import nvfp4

# Stored values are this much larger. Of int8's, a few reach both ends of its range.
GAINS = {"int8": 40, "nvfp4": 4}


def convert(call: dict[str, Any], dtype: str) -> None:
    k, v = (call[name].float() * GAINS[dtype] for name in ("k", "v"))
    if dtype == "nvfp4":
        call["k"], call["v"] = _nvfp4(k), _nvfp4(v)
        return
    is_view = call["v"].data_ptr() == call["k"].data_ptr()
    call["k"] = _int8(k)
    call["v"] = call["k"][..., : v.size(-1)] if is_view else _int8(v)


def _int8(rows: Tensor) -> Tensor:
    """It has no NaN, so its least value stands where a kernel must not look."""
    return rows.nan_to_num(-128).round().clamp(-128, 127).to(torch.int8)


def _nvfp4(rows: Tensor) -> Tensor:
    cache = rows.new_empty((*rows.shape[:3], nvfp4.row_bytes(rows.size(3))), dtype=torch.uint8)
    for part, packed in zip(nvfp4.split(cache), nvfp4.pack(rows), strict=True):
        part.copy_(packed)
    return cache
