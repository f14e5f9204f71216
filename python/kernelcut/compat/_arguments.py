"""Checks and conversions that the functions share. None of them reads a tensor's values."""

from __future__ import annotations

import torch
from torch import Tensor

BATCHED = ("batch", "tokens", "heads", "head dim")
PACKED = ("tokens", "heads", "head dim")


def checked(name: str, tensor: object, shape: tuple[str | int, ...]) -> Tensor:
    """A tensor that needs no gradient. In ``shape``, a word stands for any size."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor; got {type(tensor).__name__}")
    if tensor.dim() != len(shape) or any(
        not isinstance(wanted, str) and size != wanted
        for size, wanted in zip(tensor.shape, shape, strict=True)
    ):
        wanted = ", ".join(map(str, shape))
        raise ValueError(f"{name} must have shape [{wanted}]; got {list(tensor.shape)}")
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            f"{name} requires a gradient, but kernelcut has no backward pass; call it under "
            "torch.no_grad() or torch.inference_mode(), or detach the tensor"
        )
    return tensor


def indices(name: str, tensor: object, shape: tuple[str | int, ...], q: Tensor) -> Tensor:
    tensor = checked(name, tensor, shape)
    if tensor.dtype != torch.int32:
        raise TypeError(f"{name} must be torch.int32; got {tensor.dtype}")
    if tensor.device != q.device:
        raise ValueError(f"{name} must be on the device of q, {q.device}; got {tensor.device}")
    return dense_rows(tensor)


def dense_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def packed(tensor: Tensor) -> Tensor:
    """[tokens, heads, dim], from that or from [batch, tokens, heads, dim]."""
    return dense_rows(tensor.flatten(0, -3))


def equal_offsets(batched: Tensor) -> Tensor:
    """The ``cu_seqlens`` of a [batch, tokens, ...] tensor."""
    batch, tokens = batched.shape[:2]
    return torch.arange(batch + 1, dtype=torch.int32, device=batched.device) * tokens


def batched_lse(lse: Tensor, q: Tensor) -> Tensor:
    """[batch, heads, tokens], from [heads, batch * tokens]."""
    return torch.unflatten(lse, 1, q.shape[:2]).transpose(0, 1).contiguous()


def refuse_chunks(attention_chunk: int) -> None:
    if attention_chunk:
        raise ValueError(
            "attention_chunk must be 0, because kernelcut does not implement chunked masks; "
            f"got {attention_chunk}"
        )
