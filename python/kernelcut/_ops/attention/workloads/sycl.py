"""The CPU's attention workloads, run by the SYCL kernels on the CPU device."""

from dataclasses import dataclass, replace
from functools import partial

import kernelcut
from kernelcut._bench.workload import NotBuilt, Trial
from kernelcut._ops.attention.workloads import dense as attention
from kernelcut._ops.attention.workloads.workload import AttentionWorkload

_on_sycl = partial(kernelcut.use_backend, "sycl")


@dataclass(frozen=True, kw_only=True)
class SyclWorkload(AttentionWorkload):
    def not_built(self) -> NotBuilt | None:
        try:
            with _on_sycl():
                return super().not_built()
        except kernelcut.KernelNotBuiltError as error:
            return NotBuilt(str(error), None)

    def prepare(self) -> Trial:
        trial = super().prepare()
        return replace(trial, ours=replace(trial.ours, context=_on_sycl))


WORKLOADS = tuple(
    replace(SyclWorkload(**vars(each)), name=f"Y{each.name[1:]}", title=f"SYCL: {each.title}")
    for each in attention.WORKLOADS
    if each.name in ("U1", "U2")
)
