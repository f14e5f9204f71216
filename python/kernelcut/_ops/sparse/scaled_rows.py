"""The FP8 cache rows of sparse MLA that carry their own descales, as in common/latent.h."""

from __future__ import annotations

import torch
from torch import Tensor

LATENT_DIMS = 512
_GROUPS = 4
_PART_BYTES = [LATENT_DIMS, 4 * _GROUPS, 2 * 64]


def is_cache(tensor: Tensor) -> bool:
    return tensor.dtype.itemsize == 1 and tensor.shape[-1] == sum(_PART_BYTES)


def unpack(cache: Tensor) -> Tensor:
    """The rows in fp32."""
    latent, descales, rope = cache.view(torch.uint8).split_with_sizes(_PART_BYTES, dim=-1)
    groups = torch.unflatten(latent.view(torch.float8_e4m3fn).float(), -1, (_GROUPS, -1))
    descaled = groups * descales.view(torch.float32)[..., None]
    return torch.cat([descaled.flatten(-2), rope.view(torch.bfloat16).float()], dim=-1)


def pack(rows: Tensor) -> Tensor:
    """Scales each group's largest value to e4m3's."""
    groups = torch.unflatten(rows[..., :LATENT_DIMS].float(), -1, (_GROUPS, -1))
    descales = groups.abs().amax(-1) / torch.finfo(torch.float8_e4m3fn).max
    latent = (groups / descales[..., None]).flatten(-2).to(torch.float8_e4m3fn)
    parts = latent, descales, rows[..., LATENT_DIMS:].bfloat16()
    return torch.cat([part.view(torch.uint8) for part in parts], dim=-1)
