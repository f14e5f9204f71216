"""Copies of small tensors whose rows lie so far apart that 32 bits cannot hold their offsets."""

from __future__ import annotations

import mmap
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from kernelcut._verify.witness import NotTried

_GIB = 1 << 30
# Strides are multiples of a slab, and each tensor keeps its rows at its own place in the slabs.
_SLAB = 1 << 20
_ALIGNMENT = 256
# A quarter over 2^32 elements of 4, 2 and 1 bytes, since a tensor's last rows may be unused.
_HOST_SPAN, _DEVICE_SPANS = 20 * _GIB, (10 * _GIB, 5 * _GIB)
_MAP_NORESERVE = 0x4000


def spread(tensors: Sequence[Tensor], axis: int) -> list[Tensor]:
    """Each tensor's first and last index of ``axis`` are nearly the whole memory apart."""
    device = tensors[0].device
    memory = _host_memory() if device.type == "cpu" else _device_memory(device)
    copies, place = [], 0
    for tensor in tensors:
        rows = tensor.movedim(axis, 0)
        stride = (len(memory) // _SLAB - 1) // (len(rows) - 1) * _SLAB
        end = place + rows[0].numel() * rows.itemsize
        if end > _SLAB or not stride:
            raise ValueError(
                f"a trial's tensor of shape {list(tensor.shape)} is too large to spread"
            )
        strides = (stride // rows.itemsize, *rows.new_empty(rows.shape[1:]).stride())
        copy = memory[place:].view(rows.dtype).as_strided(rows.shape, strides)
        copies.append(copy.copy_(rows).movedim(0, axis))
        place = -(-end // _ALIGNMENT) * _ALIGNMENT
    return copies


def _host_memory() -> Tensor:
    """Only the pages that are touched cost anything."""
    margin = 8 * _GIB  # an offset that has wrapped below zero lands here, and does not crash
    try:
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
        mapping = mmap.mmap(-1, margin + _HOST_SPAN, flags)
    except OSError as error:
        raise NotTried(f"memory did not allow the trials of large offsets ({error})") from None
    return torch.frombuffer(mapping, dtype=torch.uint8)[margin:]


@cache
def _device_memory(device: torch.device) -> Tensor:
    """Kept, since torch's allocator would cut a freed block up for other tensors."""
    free, _ = torch.get_device_module(device).mem_get_info(device)
    for span in _DEVICE_SPANS:
        if 3 * span <= free:  # other processes may need the rest
            return torch.empty(span, dtype=torch.uint8, device=device)
    needed = 3 * _DEVICE_SPANS[-1] // _GIB
    raise NotTried(
        f"memory did not allow the trials of large offsets, which want {needed} GiB free"
    )
