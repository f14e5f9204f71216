"""The families that every build has: one small unit each, which takes its dtypes at run time."""

from __future__ import annotations

from typing import Any

from ..axis import Axis, camel
from ..cost import Cost
from ..family import Family, Kernel, Source
from .implementations import CPU, SM80, SM90, SYCL

# Each backend's C++ namespace, and the suffix of its headers.
_SOURCES = {"cpu": ("cpu", "h"), "cuda": ("cuda", "cuh"), "sycl": ("xpu", "h")}


class Builtin(Family[Any]):
    """Its launcher is ``<namespace>::<name>``, in ``csrc/<backend>/<name>/``."""

    always = True
    implementations = (CPU, SM80, SM90, SYCL)
    template = "builtin_unit.j2"

    def __init__(self, name: str, costs: dict[str, Cost]) -> None:
        self.name, self._costs = name, costs
        self.axes = (Axis.of_names("op", [name]),)
        self.header = f"common/{name}_params.h"
        self.signature = f"void(const {camel(name)}Params&, LaunchContext&)"
        super().__init__()

    def cost(self, kernel: Kernel[Any]) -> Cost:
        return self._costs[kernel.implementation.backend]

    def unit(self, kernel: Kernel[Any]) -> Source:
        backend = kernel.implementation.backend
        namespace, suffix = _SOURCES[backend]
        context = {
            "name": kernel.name,
            "header": f"{backend}/{self.name}/kernel.{suffix}",
            "params": f"{camel(self.name)}Params",
            "launcher": f"{namespace}::{self.name}",
        }
        return Source(self.template, context)
