"""The FP8 caches of sparse MLA that carry their own descales, as in common/latent.h."""

from __future__ import annotations

import torch
from torch import Tensor

from kernelcut._runtime.dtypes import is_quantised
from kernelcut.codegen.families.dims import LATENT_DIMS as LATENT_DIMS, ROPE_DIMS

# A slot of DeepSeek-V3.2 has a ScaledRow, and one of DeepSeek-V4 an ExponentRow and its exponents.
SCALED_BYTES, EXPONENT_BYTES = 656, 584
_SCALED_PARTS = [LATENT_DIMS, 16, 2 * ROPE_DIMS]
_EXPONENT_PARTS = [LATENT_DIMS - ROPE_DIMS, 2 * ROPE_DIMS]
EXPONENT_ROW_BYTES = sum(_EXPONENT_PARTS)
_E4M3 = torch.float8_e4m3fn
LEAST_MAXIMUM = 1e-4  # of a group, in the indexer's pages and in DeepSeek-V4's


def is_cache(tensor: Tensor) -> bool:
    return is_quantised(tensor) and tensor.shape[-1] in (SCALED_BYTES, EXPONENT_BYTES)


def quantise(
    values: Tensor, group: int, least_maximum: float = 0.0, power_of_two: bool = False
) -> tuple[Tensor, Tensor]:
    """e4m3 values and an fp32 descale for each group, whose largest value becomes at most 448."""
    groups = torch.unflatten(values.float(), -1, (-1, group))
    largest = groups.abs().nan_to_num(0.0, torch.inf).amax(-1).clamp(min=least_maximum)
    limit = torch.finfo(_E4M3).max
    # On a GPU, torch would multiply by the reciprocal of a plain number.
    descales = (largest / largest.new_tensor(limit)).clamp(min=torch.finfo().tiny)
    if power_of_two:
        descales = ((descales.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)
    return (groups / descales[..., None]).clamp(-limit, limit).flatten(-2).to(_E4M3), descales


def pack(rows: Tensor, as_written: bool = False) -> Tensor:
    """Rows of 576 values as rows of 656 bytes, under any descales or under those of a write."""
    least_maximum = LEAST_MAXIMUM * torch.finfo(_E4M3).max if as_written else 0.0
    parts = (
        *quantise(rows[..., :LATENT_DIMS], 128, least_maximum, as_written),
        rows[..., LATENT_DIMS:].bfloat16(),
    )
    return _joined(*parts)


def exponent_rows(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Rows of 512 values as their 576 bytes, and their 8 bytes of exponents."""
    latent, descales = quantise(rows[..., :-ROPE_DIMS], 64, LEAST_MAXIMUM, power_of_two=True)
    exponents = torch.nn.functional.pad(descales.view(torch.int32) >> 23, (0, 1))
    return _joined(latent, rows[..., -ROPE_DIMS:].bfloat16()), exponents.to(torch.uint8)


def pack_pages(pages: Tensor) -> Tensor:
    """[pages, page size, 1, 512] values as [pages, page size, 1, 584] bytes."""
    parts = [part.flatten(1) for part in exponent_rows(pages)]
    return torch.cat(parts, dim=1).view(*pages.shape[:-1], EXPONENT_BYTES)


def split_pages(cache: Tensor, row_bytes: int) -> tuple[Tensor, Tensor]:
    """Views [pages, page size, bytes] of the rows with which pages start, and of what follows."""
    page_size, pages = cache.shape[1], cache.view(torch.uint8).flatten(1)
    rows, rest = pages.tensor_split([page_size * row_bytes], dim=1)
    return torch.unflatten(rows, 1, (page_size, -1)), torch.unflatten(rest, 1, (page_size, -1))


def unpack(cache: Tensor) -> Tensor:
    """The rows in fp32."""
    if cache.shape[-1] == SCALED_BYTES:
        latent, scale_bytes, rope = cache.view(torch.uint8).split_with_sizes(_SCALED_PARTS, dim=-1)
        descales = scale_bytes.view(torch.float32)
    else:
        rows, exponents = split_pages(cache, EXPONENT_ROW_BYTES)
        latent, rope = rows.split_with_sizes(_EXPONENT_PARTS, dim=-1)
        descales = (exponents[..., :-1].int() << 23).view(torch.float32)
    groups = torch.unflatten(latent.view(_E4M3).float(), -1, (descales.shape[-1], -1))
    parts = (groups * descales[..., None]).flatten(-2), rope.view(torch.bfloat16).float()
    return torch.cat(parts, dim=-1).view(*cache.shape[:-1], groups.shape[-2:].numel() + ROPE_DIMS)


def _joined(*parts: Tensor) -> Tensor:
    return torch.cat([part.contiguous().view(torch.uint8) for part in parts], dim=-1)
