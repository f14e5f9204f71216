"""What compiling a unit will take: as it was measured, or as the units most like it were."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from ..declare.backend import Backend
from ..declare.cost import Cost
from ..declare.family import Family, Kernel
from .cost_record import CostRecord, Measured

_BUILD_TOOLS = Cost(3, 100, 0.1)  # the installer, CMake and the linker
_USUAL_BINDING = Cost(6, 300, 0.1)
# How much of a backend's usual unit goes to starting the compiler and reading headers.
_SHARED_PART = 0.9
_LEAST_OWN_PART = 0.02
_MOST_COMPARED = 200  # or planning would take time as the square of the units

# Each word of a kernel's name with its place, which stands for an axis. The first is the op.
_Words = frozenset[tuple[int, str]]


@dataclass(frozen=True)
class Estimate:
    cost: Cost
    is_known: bool  # a build may count on its memory, which it must otherwise learn


class Estimator:
    def __init__(self, record: CostRecord) -> None:
        self._record = record
        self._estimates: dict[tuple[str, ...], Estimate] = {}
        self._exact = {unit.kernels: unit for unit in record.units.values()}
        self._alike: dict[tuple[str, ...], list[tuple[_Words, Measured]]] = defaultdict(list)
        for unit in record.units.values():
            words = _words(unit.kernels)
            for group in _groups(unit.backend, unit.implementation, words):
                self._alike[group].append((words, unit))

    def of_unit(self, kernels: Sequence[Kernel[Any]]) -> Estimate:
        key = tuple(kernel.name for kernel in kernels)
        if key not in self._estimates:
            self._estimates[key] = self._estimate(kernels)
        return self._estimates[key]

    def _estimate(self, kernels: Sequence[Kernel[Any]]) -> Estimate:
        names, first = frozenset(kernel.name for kernel in kernels), kernels[0]
        if names in self._exact:
            return Estimate(_scaled(self._exact[names], kernels), True)
        if any(type(kernel.family).cost is not Family.cost for kernel in kernels):
            return Estimate(_declared(kernels), True)
        words = _words(names)
        for group in _groups(first.backend.name, first.implementation.name, words):
            if group in self._alike:
                costs = [_scaled(unit, kernels) for unit in _nearest(words, self._alike[group])]
                return Estimate(_typical(costs), group[:2] == ("op", first.implementation.name))
        return Estimate(_declared(kernels), False)

    def of_the_rest(self, backends: Sequence[Backend]) -> list[Cost]:
        """What a build takes beside its units."""
        names = ("", *(backend.name for backend in backends))
        own = {n: each for n, each in self._record.sources.items() if each.backend in names}
        sources = [each.cost for each in own.values()]
        # Only a binding that is compiled with the kernels' settings is measured.
        if all(each.backend or name.endswith("_tables.cpp") for name, each in own.items()):
            sources.append(_USUAL_BINDING)
        return [_BUILD_TOOLS, *sources, *(backend.base_cost for backend in backends)]


def _words(names: Iterable[str]) -> _Words:
    return frozenset(word for name in names for word in enumerate(name.split("_")))


def _groups(backend: str, implementation: str, words: _Words) -> list[tuple[str, ...]]:
    """The sets of units that one belongs to, from the closest kin to the most distant."""
    ops = sorted(word for place, word in words if not place)
    return [
        ("op", implementation, "all", *ops),
        *(("op", implementation, "any", op) for op in ops),
        *(("backend", backend, op) for op in ops),
        ("backend", backend),
    ]


def _nearest(words: _Words, units: Sequence[tuple[_Words, Measured]]) -> list[Measured]:
    compared = units[:: 1 + len(units) // _MOST_COMPARED]
    distances = [len(words ^ other) for other, _ in compared]
    least = min(distances)
    return [unit for (_, unit), far in zip(compared, distances, strict=True) if far == least]


def _typical(costs: Sequence[Cost]) -> Cost:
    return Cost(
        fmean(cost.cpu_seconds for cost in costs),
        max(cost.peak_memory_mb for cost in costs),
        fmean(cost.binary_mb for cost in costs),
    )


def _scaled(unit: Measured, kernels: Sequence[Kernel[Any]]) -> Cost:
    """To another number of kernels and of archs."""
    more_kernels = len(kernels) / len(unit.kernels)
    more_archs = (len(kernels[0].target.archs) or 1) / unit.archs
    seconds = unit.cost.cpu_seconds
    shared = _SHARED_PART * min(seconds, kernels[0].backend.unit_cost.cpu_seconds * unit.archs)
    return Cost(
        (shared + (seconds - shared) * more_kernels) * more_archs,
        unit.cost.peak_memory_mb * max(1, more_kernels),
        unit.cost.binary_mb * more_kernels * more_archs,
    )


def _declared(kernels: Sequence[Kernel[Any]]) -> Cost:
    costs = [kernel.family.cost(kernel) for kernel in kernels]
    *others, most = sorted(cost.cpu_seconds for cost in costs)
    shared = _SHARED_PART * kernels[0].backend.unit_cost.cpu_seconds
    seconds = most + sum(max(own - shared, own * _LEAST_OWN_PART) for own in others)
    archs = len(kernels[0].target.archs) or 1
    return Cost(
        seconds * archs,
        max(cost.peak_memory_mb for cost in costs),
        sum(cost.binary_mb for cost in costs) * archs,
    )
