"""From selected points to the kernels that they fold into, and what those cost."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .archs import Target
from .cost import Cost
from .family import Family, Implementation, Kernel, P, Rule
from .library import Library
from .options import Options
from .selection import Selection, select


@dataclass(frozen=True)
class Plan:
    library: Library
    options: Options
    selection: Selection
    kernels: Sequence[Kernel[Any]]  # of the requested points
    always: Sequence[Kernel[Any]]  # of the families that are in every build
    targets: Mapping[str, Target]  # of the CUDA implementations, by name
    pruned: Mapping[Rule, int]  # how many points each rule took

    @property
    def requested(self) -> Sequence[Any]:
        """The points that are valid on at least one backend, before folding."""
        return list(self.selection.origins)

    @property
    def units(self) -> list[Kernel[Any]]:
        return [*self.kernels, *self.always]

    @property
    def estimate(self) -> Cost:
        shared = self.library.backend_costs
        costs = [self.library.base_cost, *(shared[b] for b in self.options.backends if b in shared)]
        for kernel in self.units:
            target = self.targets.get(kernel.implementation.name)
            costs += [kernel.family.cost(kernel)] * (len(target.archs) if target else 1)
        return Cost(
            round(sum(cost.cpu_seconds for cost in costs)),
            max(cost.peak_memory_mb for cost in costs),
            round(sum(cost.binary_mb for cost in costs), 1),
        )


def make_plan(library: Library, options: Options) -> Plan:
    selection = select(library, options)
    pruned = Counter(rule for rule, _ in selection.dropped.values())
    targets = _targets(library.implementations, options)
    kernels, always = [], []
    for family, points in library.by_family(selection.origins).items():
        kernels += _kernels(family, points, options.backends, targets, pruned)
    for family in library.families:
        if family.always:
            always += _kernels(family, list(family.points()), options.backends, targets, Counter())
    by_kind = sorted((+pruned).items(), key=lambda item: (item[0].kind, item[0].name))
    return Plan(library, options, selection, kernels, always, targets, dict(by_kind))


def _kernels(
    family: Family[P],
    requested: Sequence[P],
    backends: Sequence[str],
    targets: Mapping[str, Target],
    pruned: Counter[Rule],
) -> list[Kernel[P]]:
    points = requested
    for fold in family.folds:
        folded = [fold.into(point) for point in points]
        pruned[fold] += sum(a != b for a, b in zip(points, folded, strict=True))
        points = folded

    kernels: list[Kernel[P]] = []
    for backend in backends:
        served: dict[P, list[P]] = defaultdict(list)
        for point, folded_point in zip(requested, points, strict=True):
            if rule := family.refusal(point, backend):
                pruned[rule] += 1
            else:
                served[folded_point].append(point)
        kernels += (
            Kernel(family.variant_name(key, each.name, v), family, each, key, tuple(own), v)
            for each in family.implementations
            if each.backend == backend and (backend != "cuda" or each.name in targets)
            for key, own in served.items()
            for v in family.variants(key, each.name)
        )
    return kernels


def _targets(implementations: Sequence[Implementation], options: Options) -> dict[str, Target]:
    claimed = {implementation.arch for implementation in implementations}
    targets = {}
    for implementation in implementations:
        own = implementation.arch
        archs = tuple(a for a in options.archs if (a == own if own else a not in claimed))
        if implementation.backend == "cuda" and archs:
            targets[implementation.name] = Target(archs, portable=own is None)
    return targets
