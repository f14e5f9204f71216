"""Plans a step: finds the pages that its sequences share."""

from typing import Any

from ..builtin import Builtin
from ..implementations import CPU, SM80, SM90
from ..records import Record
from .arguments import PLAN

# Every backend runs csrc/common/plan/make_plan.h. SYCL's attention takes no plan.
_RECORDS: tuple[Record[Any], ...] = (
    Record(CPU, "cpu/plan/kernel.h", "cpu::plan"),
    Record(SM80, "cuda/plan/kernel.cuh", "cuda::plan"),
    Record(SM90, "cuda/plan/kernel.cuh", "cuda::plan"),
)

FAMILY = Builtin("plan", (PLAN,), _RECORDS)
