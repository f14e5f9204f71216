"""The sm80 kernels against FlashAttention-2. On Hopper they stand in for the GPUs that get them."""

from dataclasses import dataclass, replace
from functools import partial

from kernelcut._bench.workload import NotBuilt, Trial
from kernelcut._ops.attention.workloads import dense
from kernelcut._ops.attention.workloads.workload import AttentionWorkload
from kernelcut._runtime.devices import local_implementations
from kernelcut._runtime.routing import use_implementation
from kernelcut.codegen.families.implementations import SM80


@dataclass(frozen=True, kw_only=True)
class _OnSm80(AttentionWorkload):
    def not_built(self) -> NotBuilt | None:
        if SM80.name not in local_implementations():
            return NotBuilt("no sm80 kernel runs here: add 8.0 to the build's archs", None)
        with use_implementation(SM80.name):
            return super().not_built()

    def prepare(self) -> Trial:
        trial = super().prepare()
        ours = replace(trial.ours, context=partial(use_implementation, SM80.name))
        return replace(trial, ours=ours)


def _stand_in(name: str, row: AttentionWorkload) -> _OnSm80:
    title = f"sm80 kernels as a stand-in: {row.title}"
    return replace(_OnSm80(**vars(row)), name=name, title=title, page=None, peers=("fa2",))


_DENSE = {row.name: row for row in dense.WORKLOADS}

WORKLOADS = tuple(
    _stand_in(f"B{number}", _DENSE[row])
    for number, row in enumerate(("P1", "P2", "P4", "P5", "D1"), 1)
)
