"""An NVFP4 cache in plain torch, laid out as csrc/common/nvfp4.h tells."""

from __future__ import annotations

from itertools import pairwise

import torch
from torch import Tensor

BLOCK = 16
_BLOCK_BYTES = BLOCK // 2 + 1
_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def is_cache(tensor: Tensor) -> bool:
    return tensor.dtype == torch.uint8 and tensor.dim() == 4 and tensor.shape[3] % _BLOCK_BYTES == 0


def head_dim(cache: Tensor) -> int:
    return cache.shape[3] // _BLOCK_BYTES * BLOCK


def row_bytes(dim: int) -> int:
    return dim // BLOCK * _BLOCK_BYTES


def split(cache: Tensor) -> tuple[Tensor, Tensor]:
    """Views of its packed values and of its scales, as bytes [pages, page size, heads, any]."""
    blocks, rows = cache.shape[3] // _BLOCK_BYTES, cache.shape[1] * cache.shape[2]

    def part(block_bytes: int, start: int) -> Tensor:
        steps = (step // _BLOCK_BYTES * block_bytes for step in cache.stride()[1:3])
        shape, offset = (*cache.shape[:3], blocks * block_bytes), cache.storage_offset() + start
        return cache.as_strided(shape, (cache.stride(0), *steps, 1), offset)

    return part(BLOCK // 2, 0), part(1, rows * blocks * BLOCK // 2)


def unpack(values: Tensor, scales: Tensor) -> Tensor:
    """Rows of ``split()`` in fp32."""
    table = torch.tensor([*_MAGNITUDES, *(-each for each in _MAGNITUDES)], device=values.device)
    codes = torch.stack([values & 15, values >> 4], dim=-1).flatten(-2)
    return table[codes.long()] * scales.view(torch.float8_e4m3fn).float().repeat_interleave(
        BLOCK, -1
    )


def pack(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The values and scales of fp32 rows. A block's largest value goes to about 6."""
    blocks = torch.unflatten(rows, -1, (-1, BLOCK))
    ratios = blocks.abs().amax(-1).double() / _MAGNITUDES[-1]
    scales = ratios.float().clamp(max=torch.finfo(torch.float8_e4m3fn).max).to(torch.float8_e4m3fn)
    units = scales.float()[..., None]
    sizes = blocks.abs()
    codes = torch.zeros_like(blocks, dtype=torch.uint8)
    for code, (below, above) in enumerate(pairwise(_MAGNITUDES)):
        middle = units * ((below + above) / 2)
        codes += (sizes >= middle if code % 2 else sizes > middle) & (units > 0)  # ties go to even
    codes = (codes + 8 * (blocks < 0)).to(torch.uint8).flatten(-2)
    return codes[..., 0::2] | codes[..., 1::2] << 4, scales.view(torch.uint8)
