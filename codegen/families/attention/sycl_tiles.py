"""Tile shapes of the SYCL kernels. Each field becomes a constant of the unit's config."""

from __future__ import annotations

from dataclasses import dataclass

from .axes import HeadDim

SYCL_MAX_HEAD_DIM = 256


@dataclass(frozen=True)
class SyclTile:
    sub_groups: int  # of 16 work-items
    block_keys: int  # a multiple of 16
    sub_group_rows: int = 2


def sycl_tile(op: str, head_dim: HeadDim) -> SyclTile:
    """Wider heads get smaller tiles, to stay within 64 KB of local memory."""
    block_keys = 32 if max(head_dim) <= 128 else 16
    if op == "decode":
        return SyclTile(4, block_keys)
    return SyclTile(16 if max(head_dim) <= 192 else 8, block_keys)
