"""Writes new K and V to a paged cache."""

from typing import Any

from ..builtin import Builtin
from ..implementations import CPU, SM80, SM90, SYCL
from ..records import Record
from . import scaled
from .append import APPEND
from .arguments import WRITE

_RECORDS: tuple[Record[Any], ...] = (
    Record(CPU, "cpu/cache/kernel.h", "cpu::cache"),
    Record(SM80, "cuda/cache/kernel.cuh", "cuda::cache"),
    Record(SM90, "cuda/cache/kernel.cuh", "cuda::cache"),
    Record(SYCL, "sycl/cache/kernel.h", "xpu::cache"),
)

FAMILY = Builtin("cache", (WRITE, APPEND, *scaled.CALLS), _RECORDS)
