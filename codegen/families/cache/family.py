"""Writes new K and V to a paged cache."""

from typing import Any

from ...cost import Cost
from ..builtin import Builtin
from ..implementations import CPU, SM80, SM90, SYCL
from ..records import Record

_RECORDS: tuple[Record[Any], ...] = (
    Record(CPU, "cpu/cache/kernel.h", "cpu::cache", Cost(0.6, 90, 0.02)),
    Record(SM80, "cuda/cache/kernel.cuh", "cuda::cache", Cost(1.8, 190, 0.03)),
    Record(SM90, "cuda/cache/kernel.cuh", "cuda::cache", Cost(1.8, 190, 0.03)),
    Record(SYCL, "sycl/cache/kernel.h", "xpu::cache", Cost(3.2, 215, 0.05)),
)

FAMILY = Builtin("cache", (), _RECORDS)
