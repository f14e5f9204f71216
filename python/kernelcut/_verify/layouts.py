"""Copies of a tensor as callers may store it."""

from __future__ import annotations

from typing import Literal, get_args

import torch
from torch import Tensor

Layout = Literal["dense", "padded", "transposed", "unaligned"]
LAYOUTS: tuple[Layout, ...] = get_args(Layout)


def laid_out(tensor: Tensor, layout: Layout) -> Tensor:
    """The last stride stays 1. The gaps hold bytes that are NaN in every dtype."""
    before, after = {"padded": (8, 8), "unaligned": (1, 2)}.get(layout, (0, 0))
    source = tensor.transpose(-2, -3) if layout == "transposed" else tensor
    width = before + source.shape[-1] + after
    storage = tensor.new_full((*source.shape[:-1], width * tensor.itemsize), 255, dtype=torch.uint8)
    copy = storage.view(tensor.dtype)[..., before : width - after].copy_(source)
    return copy.transpose(-2, -3) if layout == "transposed" else copy
