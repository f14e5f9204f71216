"""Rotary position embedding, as ``flash_attn_with_kvcache`` applies it."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from kernelcut.compat._arguments import checked


class Rotary(NamedTuple):
    cos: Tensor  # [positions, pairs]
    sin: Tensor
    interleaved: bool  # a pair is dims 2i and 2i + 1, and not dims i and i + pairs

    @staticmethod
    def of(cos: object, sin: object, interleaved: bool, q: Tensor, capacity: int) -> Rotary:
        cos = checked("rotary_cos", cos, ("positions", "rotary dim / 2"))
        sin = checked("rotary_sin", sin, tuple(cos.shape))
        if len(cos) < capacity or 2 * cos.shape[1] > q.shape[-1]:
            raise ValueError(
                f"rotary_cos must have at least {capacity} rows, as the cache has positions, and "
                f"at most {q.shape[-1] // 2} columns; got shape {list(cos.shape)}"
            )
        if not cos.device == sin.device == q.device:
            raise ValueError(
                f"rotary_cos and rotary_sin must be on the device of q, {q.device}; "
                f"got {cos.device} and {sin.device}"
            )
        return Rotary(cos, sin, interleaved)

    def turn(self, rows: Tensor, positions: Tensor) -> Tensor:
        """Turns the leading dims of [tokens, heads, dim] in fp32, and rounds once."""
        pairs = self.cos.shape[1]
        positions = positions.clamp(0, len(self.cos) - 1)
        cos, sin = self.cos[positions, None].float(), self.sin[positions, None].float()
        shape, dim = ((pairs, 2), -1) if self.interleaved else ((2, pairs), -2)
        x, y = torch.unflatten(rows[..., : 2 * pairs].float(), -1, shape).unbind(dim)
        turned = torch.stack([x * cos - y * sin, x * sin + y * cos], dim).flatten(-2)
        if rows.element_size() == 1:  # a turn can take a component past FP8's range
            largest = torch.finfo(rows.dtype).max
            turned = turned.clamp(-largest, largest)
        return torch.cat([turned.to(rows.dtype), rows[..., 2 * pairs :]], -1)
