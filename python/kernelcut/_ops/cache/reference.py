"""A cache write in plain torch. Kernels must match it exactly."""

from __future__ import annotations

import torch
from torch import Tensor


def stored(source: Tensor, dtype: torch.dtype, scale: Tensor | None) -> Tensor:
    """What a cache of `dtype` holds for `source` [tokens, heads, dim]."""
    if dtype.itemsize > 1 or source.dtype == dtype or scale is None:
        return source.to(dtype)
    largest = torch.finfo(dtype).max
    quotient = source.double() / scale.double()[..., None]
    return quotient.float().clamp(-largest, largest).to(dtype)


def write(source: Tensor, cache: Tensor, slots: Tensor, scale: Tensor | None) -> None:
    pages, page_size = cache.shape[:2]
    rows = stored(source[: len(slots)], cache.dtype, scale)
    used = (slots >= 0) & (slots < pages * page_size)
    if cache.itemsize == 1:  # torch cannot index FP8 on every device
        rows, cache = rows.view(torch.uint8), cache.view(torch.uint8)
    cache[slots[used] // page_size, slots[used] % page_size] = rows[used]
