"""Merges attention states by their log-sum-exps."""

from typing import Any

from ...cost import Cost
from ..builtin import Builtin
from ..implementations import CPU, SM80, SM90, SYCL
from ..records import Record
from .arguments import PAIR, STACK, TERM

# Every backend runs the arithmetic of csrc/common/merge_row.h.
_ACCEPTED = ("output_lse", "prefill_tokens_with_context", "output_scale")

_RECORDS: tuple[Record[Any], ...] = (
    Record(CPU, "cpu/merge/kernel.h", "cpu::merge", Cost(0.8, 90, 0.02), _ACCEPTED),
    Record(SM80, "cuda/merge/kernel.cuh", "cuda::merge", Cost(2.2, 190, 0.15), _ACCEPTED),
    Record(SM90, "cuda/merge/kernel.cuh", "cuda::merge", Cost(2.2, 190, 0.15), _ACCEPTED),
    Record(SYCL, "sycl/merge/kernel.h", "xpu::merge", Cost(3.1, 215, 0.04), _ACCEPTED),
)

FAMILY = Builtin("merge", (PAIR, STACK, TERM), _RECORDS)
