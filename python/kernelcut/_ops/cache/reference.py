"""A cache write in plain torch. Kernels must match it exactly."""

from __future__ import annotations

import torch
from torch import Tensor

from kernelcut._ops.cache import nvfp4
from kernelcut._runtime.dtypes import LARGEST


def stored(source: Tensor, dtype: torch.dtype, scale: Tensor | None) -> Tensor:
    """What a cache of `dtype` holds for `source` [tokens, heads, dim]."""
    if dtype not in LARGEST or source.dtype == dtype or scale is None:
        return source.to(dtype)
    quotient, largest = _quotient(source, scale[..., None]), LARGEST[dtype]
    if dtype == torch.int8:
        return quotient.nan_to_num().round().clamp(-largest - 1, largest).to(dtype)
    return quotient.clamp(-largest, largest).to(dtype)


def found_scales(source: Tensor, dtype: torch.dtype) -> Tensor:
    """For each token and head, what takes its largest value to that of `dtype`."""
    largest = source.abs().masked_fill(source.isnan(), 0).amax(-1)
    scales = _quotient(largest, largest.new_tensor(LARGEST[dtype], dtype=torch.float32))
    return scales.clamp(min=torch.finfo(torch.float32).tiny)


def write(source: Tensor, cache: Tensor, slots: Tensor, scale: Tensor | None) -> None:
    """A 3-D ``scale`` of a quantised cache is written too."""
    pages, page_size = cache.shape[:2]
    source, used = source[: len(slots)], (slots >= 0) & (slots < pages * page_size)
    places = slots[used] // page_size, slots[used] % page_size
    if scale is not None and nvfp4.is_cache(cache):
        packed = nvfp4.pack(_quotient(source, scale[..., None]))
        for part, rows in zip(nvfp4.split(cache), packed, strict=True):
            part[places] = rows[used]
        return
    if scale is not None and scale.dim() == 3 and cache.dtype in LARGEST:
        found = found_scales(source, cache.dtype)
        scale[places], scale = found[used], found
    rows = stored(source, cache.dtype, scale)
    if cache.dtype in LARGEST:  # torch cannot index FP8 on every device
        rows, cache = rows.view(torch.uint8), cache.view(torch.uint8)
    cache[places] = rows[used]


def _quotient(values: Tensor, divisor: Tensor) -> Tensor:
    """Rounded once, which a GPU's division by a scalar is not."""
    return (values.double() / divisor.double()).float()
