"""Each module here lists its ``WORKLOADS``, and is found by being here."""

from functools import cache
from importlib import import_module
from pkgutil import iter_modules

from kernelcut._bench.workload import Workload


@cache
def workloads() -> dict[str, Workload]:
    found: dict[str, Workload] = {}
    for module in iter_modules(__path__, f"{__name__}."):
        for workload in import_module(module.name).WORKLOADS:
            if found.setdefault(workload.name, workload) is not workload:
                raise RuntimeError(f"{module.name} takes the id {workload.name} a second time")
    return found
