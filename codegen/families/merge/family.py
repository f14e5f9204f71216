"""Merges attention states by their log-sum-exps."""

from typing import Any

from ..builtin import Builtin
from ..implementations import CPU, SM80, SM90, SYCL
from ..records import Record
from .arguments import PAIR, STACK, TERM

# Every backend runs the arithmetic of csrc/common/merge_row.h.
_ACCEPTED = ("output_lse", "prefill_tokens_with_context", "output_scale")

_RECORDS: tuple[Record[Any], ...] = (
    Record(CPU, "cpu/merge/kernel.h", "cpu::merge", _ACCEPTED),
    Record(SM80, "cuda/merge/kernel.cuh", "cuda::merge", _ACCEPTED),
    Record(SM90, "cuda/merge/kernel.cuh", "cuda::merge", _ACCEPTED),
    Record(SYCL, "sycl/merge/kernel.h", "xpu::merge", _ACCEPTED),
)

FAMILY = Builtin("merge", (PAIR, STACK, TERM), _RECORDS)
