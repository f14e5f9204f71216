"""Checks of lengths and indices, under the names that FlashAttention gives them."""

from __future__ import annotations

import torch
from torch import Tensor

from kernelcut._ops.registration import is_traced
from kernelcut._runtime.switches import checks_enabled


def checks_metadata(q: Tensor) -> bool:
    """In a compiled graph the kernels' own checks remain, under their own arguments' names."""
    if is_traced():
        return False
    if q.is_cpu:
        return True
    return checks_enabled() and not (q.is_cuda and torch.cuda.is_current_stream_capturing())


def require_within(name: str, values: Tensor | None, low: int | Tensor, high: int | Tensor) -> None:
    """Reads ``values``, and so waits for a GPU."""
    if values is not None and (wrong := ((values < low) | (values > high)).nonzero()).numel():
        at = int(wrong[0])
        least, most = (
            int(bound[at]) if isinstance(bound, Tensor) else bound for bound in (low, high)
        )
        raise ValueError(f"{name}[{at}] must be between {least} and {most}; got {int(values[at])}")
