"""Writes new K and V to a paged cache."""

from typing import Any

from ...cost import Cost
from ..builtin import Builtin
from ..implementations import CPU, SM80, SM90, SYCL
from ..records import Record
from .append import APPEND
from .arguments import WRITE
from .scaled import SCALED_GATHER, SCALED_WRITE

_RECORDS: tuple[Record[Any], ...] = (
    Record(CPU, "cpu/cache/kernel.h", "cpu::cache", Cost(1.9, 90, 0.03)),
    Record(SM80, "cuda/cache/kernel.cuh", "cuda::cache", Cost(2.0, 190, 0.05)),
    Record(SM90, "cuda/cache/kernel.cuh", "cuda::cache", Cost(2.0, 190, 0.05)),
    Record(SYCL, "sycl/cache/kernel.h", "xpu::cache", Cost(4.0, 215, 0.08)),
)

FAMILY = Builtin("cache", (WRITE, APPEND, SCALED_WRITE, SCALED_GATHER), _RECORDS)
