"""Copies of a tensor as callers may store it. The last stride stays 1, and the gaps hold NaN."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Literal, get_args

import torch
from torch import Tensor

NAN_BYTE = 0xFF  # all ones are NaN in every floating dtype

Layout = Literal["dense", "padded", "transposed", "unaligned"]
LAYOUTS: tuple[Layout, ...] = get_args(Layout)

# Takes a tensor, and a number that differs among the tensors of a call.
StridePattern = Callable[[Tensor, int], Tensor]


def laid_out(tensor: Tensor, layout: Layout) -> Tensor:
    gaps = {"padded": {-1: (8, 8)}, "unaligned": {-1: (1, 2)}}.get(layout, {})
    return _copy(tensor, gaps, head_major=layout == "transposed")


def bytes_behind(tensor: Tensor) -> Tensor:
    """The whole of its storage."""
    return tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


def _copy(tensor: Tensor, gaps: Mapping[int, tuple[int, int]], head_major: bool = False) -> Tensor:
    """``gaps`` counts the indices to leave before and after the copy, by dim."""
    swapped = head_major and tensor.dim() > 2
    source = tensor.transpose(-2, -3) if swapped else tensor
    shape = list(source.shape)
    for dim, gap in gaps.items():
        shape[dim] += sum(gap)
    shape[-1] *= source.itemsize
    copy = source.new_full(shape, NAN_BYTE, dtype=torch.uint8).view(source.dtype)
    for dim, (before, _) in gaps.items():
        copy = copy.narrow(dim, before, source.size(dim))
    copy.copy_(source)
    return copy.transpose(-2, -3) if swapped else copy


def _unlike_the_others(tensor: Tensor, salt: int) -> Tensor:
    gaps = {dim: (1, salt) for dim in range(tensor.dim() - 1)}
    return _copy(tensor, gaps | {-1: (16, 16 * salt)}, head_major=salt % 2 == 1)


STRIDE_PATTERNS: dict[str, StridePattern] = {
    "with its heads cut from a fused QKV": lambda tensor, _: _copy(tensor, {-2: (2, 1)}),
    "with K and V interleaved by page": lambda tensor, _: _copy(tensor, {1: (tensor.size(1), 0)}),
    "head-major": lambda tensor, _: _copy(tensor, {}, head_major=True),
    "head-major, with K and V in one row": lambda tensor, _: _copy(
        tensor, {-1: (tensor.size(-1), 0)}, head_major=True
    ),
    "with gaps in every dim, and no two tensors alike": _unlike_the_others,
}
