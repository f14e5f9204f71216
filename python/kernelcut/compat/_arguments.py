"""Checks and conversions that the functions share. None of them reads a tensor's values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kernelcut.codegen.families.dims import HEAD_DIM_STEP

BATCHED = ("batch", "tokens", "heads", "head dim")
PACKED = ("tokens", "heads", "head dim")


def checked(name: str, tensor: object, shape: tuple[str | int, ...]) -> Tensor:
    """In ``shape``, a word stands for any size."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor; got {type(tensor).__name__}")
    sizes = tensor.shape
    fits = len(sizes) == len(shape)
    for at, wanted in enumerate(shape):
        fits = fits and (type(wanted) is str or sizes[at] == wanted)
    if not fits:
        raise ValueError(
            f"{name} must have shape [{', '.join(map(str, shape))}]; got {list(sizes)}"
        )
    return tensor


def indices(name: str, tensor: object, shape: tuple[str | int, ...], q: Tensor) -> Tensor:
    tensor = checked(name, tensor, shape)
    if tensor.dtype != torch.int32:
        raise TypeError(f"{name} must be torch.int32; got {tensor.dtype}")
    if tensor.device != q.device:
        raise ValueError(f"{name} must be on the device of q, {q.device}; got {tensor.device}")
    return dense_rows(tensor)


def offsets_of(
    name: str, tensor: Tensor, offsets_name: str, offsets: object, q: Tensor
) -> tuple[Tensor | None, int]:
    """Checks a tensor that is batched, or else packed by ``offsets``, and counts its sequences."""
    if offsets is None:
        return None, checked(name, tensor, BATCHED).shape[0]
    checked(name, tensor, PACKED)
    offsets = indices(offsets_name, offsets, ("batch + 1",), q)
    return offsets, offsets.shape[0] - 1


def dense_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride()[-1] == 1 else tensor.contiguous()


def packed(tensor: Tensor) -> Tensor:
    """[tokens, heads, dim], from that or from [batch, tokens, heads, dim]."""
    return dense_rows(tensor.flatten(0, -3))


def batched_lse(lse: Tensor, q: Tensor) -> Tensor:
    """[batch, heads, tokens], from [heads, batch * tokens]."""
    return torch.unflatten(lse, 1, q.shape[:2]).transpose(0, 1).contiguous()


def padded(tensor: Tensor) -> Tensor:
    """With zeros after its head dim, up to one that the kernels take."""
    missing = -tensor.shape[-1] % HEAD_DIM_STEP
    return dense_rows(torch.nn.functional.pad(tensor, (0, missing)) if missing else tensor)


def window_of(window_size: Any) -> Sequence[int] | None:
    return window_size.tolist() if isinstance(window_size, (Tensor, np.ndarray)) else window_size


def check_version(ver: int) -> None:
    """SGLang's argument. Every version names the same kernels."""
    if ver not in (2, 3, 4):
        raise ValueError(f"ver must be 2, 3 or 4; got {ver!r}")
