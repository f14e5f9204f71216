"""The FP8 caches that hold their own descales, in plain torch, for any declared layout."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from kernelcut._runtime.dtypes import is_quantised
from kernelcut.codegen.families.rows import ROW_LAYOUTS, SCALED_ROWS, RowLayout

_E4M3 = torch.float8_e4m3fn
_LARGEST = torch.finfo(_E4M3).max


def is_cache(tensor: Tensor) -> bool:
    return is_quantised(tensor) and tensor.shape[-1] in ROW_LAYOUTS


def parts_of(cache: Tensor, layout: RowLayout) -> list[Tensor]:
    """Views of the bytes of each slot's FP8 values, of its descales and of its rope."""
    sizes = [layout.fp8_dims, layout.descale_bytes, 2 * layout.rope_dims]
    if not layout.descales_apart:
        return list(cache.view(torch.uint8).split_with_sizes(sizes, dim=-1))
    slots, row_bytes = cache.shape[1:-1], layout.slot_bytes - layout.descale_bytes
    rows, descales = cache.view(torch.uint8).flatten(1).tensor_split([slots.numel() * row_bytes], 1)
    values, rope = torch.unflatten(rows, 1, (*slots, row_bytes)).tensor_split([sizes[0]], -1)
    return [values, torch.unflatten(descales, 1, (*slots, sizes[1])), rope]


def quantise(rows: Tensor, layout: RowLayout, powers_of_two: bool = True) -> list[Tensor]:
    """What ``parts_of`` holds for these rows. A group's largest value becomes at most 448."""
    values, rope = rows.tensor_split([layout.fp8_dims], -1)
    groups = torch.unflatten(values.float(), -1, (layout.groups, -1))
    largest = groups.abs().nan_to_num(0.0, torch.inf).amax(-1).clamp(min=layout.least_maximum)
    # On a GPU, torch would multiply by the reciprocal of a plain number.
    descales = (largest / largest.new_tensor(_LARGEST)).clamp(min=torch.finfo().tiny)
    if powers_of_two:
        descales = ((descales.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)
    values = (groups / descales[..., None]).clamp(-_LARGEST, _LARGEST).flatten(-2).to(_E4M3)
    if layout.exponents:
        spare = (0, layout.descale_bytes - layout.groups)
        descales = torch.nn.functional.pad(descales.view(torch.int32) >> 23, spare).byte()
    return [_bytes_of(part) for part in (values, descales, rope.bfloat16())]


def descale(parts: list[Tensor], layout: RowLayout) -> Tensor:
    """The rows of ``parts_of`` in fp32."""
    values, descales, rope = parts
    if layout.exponents:
        descales = descales[..., : layout.groups].int() << 23
    groups = torch.unflatten(values.view(_E4M3).float(), -1, (layout.groups, layout.group_dims))
    latent = (groups * descales.view(torch.float32)[..., None]).flatten(-2)
    if not layout.rope_dims:
        return latent
    return torch.cat([latent, rope.view(torch.bfloat16).float()], -1)


def pack(rows: Tensor, layout: RowLayout = SCALED_ROWS) -> Tensor:
    """A cache of these rows. Unlike those of a write, its fp32 descales take any value."""
    exact = layout if layout.exponents else replace(layout, least_maximum=0.0)
    cache = rows.new_empty((*rows.shape[:-1], layout.slot_bytes), dtype=torch.uint8)
    stored = quantise(rows, exact, layout.exponents)
    for part, its_bytes in zip(parts_of(cache, layout), stored, strict=True):
        part.copy_(its_bytes)
    return cache


def unpack(cache: Tensor) -> Tensor:
    """The rows in fp32."""
    layout = ROW_LAYOUTS[cache.shape[-1]]
    return descale(parts_of(cache, layout), layout)


def _bytes_of(part: Tensor) -> Tensor:
    return part.contiguous().view(torch.uint8) if part.shape[-1] else part.byte()
