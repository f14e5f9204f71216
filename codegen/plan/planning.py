"""From selected points to the kernels that they fold into, their units, and what those cost."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any

from ..declare import names
from ..declare.archs import Target
from ..declare.cost import Cost
from ..declare.family import Family, Implementation, Kernel, P, Rule
from ..declare.library import Library
from ..declare.option import Options
from ..errors import UserError, notice
from ..select import winners
from ..select.selection import Selection, select
from .cost_record import CostRecord
from .estimates import Estimate, Estimator
from .tuned import Tuned, apply_winners


@dataclass(frozen=True)
class Unit:
    """A source file to compile. Its kernels have one backend and the same flags."""

    name: str
    kernels: Sequence[Kernel[Any]]

    @cached_property
    def target(self) -> Target:
        return Target.union(kernel.target for kernel in self.kernels)

    @property
    def implementation(self) -> Implementation:
        return self.kernels[0].implementation

    @property
    def file(self) -> str:
        return self.name + self.kernels[0].backend.suffix

    @property
    def flags(self) -> tuple[str, ...]:
        """Beyond those that every unit of its backend gets."""
        first = self.kernels[0]
        tuned = first.backend.tuned_flags if first.family.tuning else ()
        return (*self.target.flags, *tuned, *self.implementation.flags)


@dataclass(frozen=True)
class Plan:
    library: Library
    options: Options
    selection: Selection
    kernels: Sequence[Kernel[Any]]  # of the requested points
    always: Sequence[Kernel[Any]]  # of the families that are in every build
    pruned: Mapping[Rule, int]  # how many points each rule took
    tuned: Tuned = field(default_factory=Tuned)

    @property
    def requested(self) -> Sequence[Any]:
        """The points that are valid on at least one backend, before folding."""
        return list(self.selection.origins)

    @property
    def all_kernels(self) -> list[Kernel[Any]]:
        return [*self.kernels, *self.always]

    @cached_property
    def units(self) -> list[Unit]:
        # Kernels that would share a unit cannot where their archs differ, unless they are
        # declared to: then the unit is compiled for the archs of all.
        hosts = {kernel.implementation.units_of for kernel in self.all_kernels}
        groups: dict[tuple[str, object], list[Kernel[Any]]] = defaultdict(list)
        for kernel in self.all_kernels:
            own = kernel.implementation
            is_joint = own.units_of or own.name in hosts
            compiled = (own.units_of or own.name, own.flags) if is_joint else (own, kernel.target)
            groups[kernel.family.unit_name(kernel), compiled].append(kernel)
        uses = Counter(name for name, _ in groups)
        return [
            Unit(name if uses[name] == 1 else kernels[0].name, kernels)
            for (name, _), kernels in groups.items()
        ]

    @cached_property
    def targets(self) -> dict[str, Target]:
        """Of each implementation that has archs, as its first kernel is compiled."""
        first: dict[str, Target] = {}
        for kernel in self.all_kernels:
            first.setdefault(kernel.implementation.name, kernel.target)
        return {name: target for name, target in first.items() if target.archs}

    @cached_property
    def record(self) -> CostRecord:
        return CostRecord.load(self.library.costs)

    @cached_property
    def _estimator(self) -> Estimator:
        return Estimator(self.record)

    def estimate_of(self, unit: Unit) -> Estimate:
        return self._estimator.of_unit(unit.kernels)

    def longest_first(self, units: Sequence[Unit]) -> list[Unit]:
        """Of equals the last comes first, since its sizes are the largest."""
        return sorted(units, key=lambda unit: self.estimate_of(unit).cost.cpu_seconds)[::-1]

    @property
    def estimate(self) -> Cost:
        backends = list(map(self.library.backend, self.options.backends))
        costs = self._estimator.of_the_rest(backends)
        costs += (self.estimate_of(unit).cost for unit in self.units)
        return Cost(
            round(sum(cost.cpu_seconds for cost in costs)),
            round(max(cost.peak_memory_mb for cost in costs)),
            round(sum(cost.binary_mb for cost in costs), 1),
        )


def make_plan(library: Library, options: Options) -> Plan:
    selection, won = select(library, options), winners.of_build(library, options)
    return plan_selection(library, options, *apply_winners(library, options, selection, won))


def plan_selection(library: Library, options: Options, selection: Selection, tuned: Tuned) -> Plan:
    pruned = Counter(rule for rule, _ in selection.dropped.values())
    kernels: list[Kernel[Any]] = []
    always: list[Kernel[Any]] = []
    for family, points in library.by_family(selection.origins).items():
        own = _kernels(library, options, family, points, pruned, tuned)
        _check_coverage(library, options, family, points, own)
        kernels += own
    for family in library.families:
        if family.always:
            always += _kernels(library, options, family, list(family.points()), Counter(), tuned)
    _check_names([*kernels, *always])
    by_kind = sorted((+pruned).items(), key=lambda item: (item[0].kind, item[0].name))
    return Plan(library, options, selection, kernels, always, dict(by_kind), tuned)


def _kernels(
    library: Library,
    options: Options,
    family: Family[P],
    requested: Sequence[P],
    pruned: Counter[Rule],
    tuned: Tuned,
) -> list[Kernel[P]]:
    shares = cache(lambda implementations: library.share(family, implementations, options))
    usual = shares(tuple(family.implementations))
    taken: set[tuple[Rule, P, str]] = set()  # a fold counts once, and a refusal once a backend
    served: dict[Implementation, dict[P, dict[P, Target]]] = defaultdict(lambda: defaultdict(dict))
    for point in requested:
        able = family.implementing(point)
        for backend in options.backends:
            if all(each.backend != backend for each in able):
                taken.update((r, point, backend) for r in [family.refusal(point, backend)] if r)
        for each in usual:
            if each not in able and (rule := family.refusal(point, each.backend, each.name)):
                taken.add((rule, point, each.backend))
        for each, target in shares(able).items():
            if not tuned.builds(point, each):
                continue
            folded = point
            for fold, folded in family.folding(point, each.name):
                taken.add((fold, point, ""))
                _check_folded(family, fold, folded)
            served[each][folded][point] = target
    pruned.update(rule for rule, _, _ in taken)

    kernels: list[Kernel[P]] = []
    for backend in options.backends:
        for each in (each for each in family.implementations if each.backend == backend):
            for key, own in served[each].items():
                target = _for_all(library, options, each, own.values())
                shared = (family, each, library.backend(backend), target, key, tuple(own))
                for variant in family.variants(key, each.name):
                    name = family.variant_name(key, each.name, variant)
                    kernels.append(Kernel(name, *shared, variant))
    return kernels


def _for_all(
    library: Library, options: Options, implementation: Implementation, targets: Iterable[Target]
) -> Target:
    """Points that fold into one kernel may each have come to it for other archs."""
    first, *others = dict.fromkeys(targets)
    if not others:
        return first
    archs = tuple(a for a in options.archs if any(a in each.archs for each in (first, *others)))
    return library.targets([implementation], replace(options, archs=archs))[implementation]


def _check_folded(family: Family[P], fold: Rule, point: P) -> None:
    for axis in family.axes:
        if not axis.can_hold(value := getattr(point, axis.name)):
            raise UserError(f"fold {fold.name} gives {axis.name}={value!r}, which the axis lacks")


def _check_names(kernels: Sequence[Kernel[Any]]) -> None:
    seen: dict[str, Kernel[Any]] = {}
    for kernel in kernels:
        names.check_identifier("a kernel's name", kernel.name)
        other = seen.setdefault(kernel.name, kernel)
        if other is not kernel:
            both = " and for ".join(k.family.selector([k.point]) for k in (other, kernel))
            raise UserError(f"a kernel's name must be unique, but {kernel.name} stands for {both}")


def _check_coverage(
    library: Library,
    options: Options,
    family: Family[P],
    points: Sequence[P],
    kernels: Sequence[Kernel[P]],
) -> None:
    """A build must not hold less than was asked for, and say nothing."""
    served = {point for kernel in kernels for point in kernel.requested}
    gaps = "; ".join(_gaps(library, options, family))
    if missing := [point for point in points if point not in served]:
        why = gaps or f"no implementation of {family.name} in this build has one"
        raise UserError(f"no kernel would be built for {family.selector(missing)}: {why}")
    if gaps:
        notice(gaps)


def _gaps(library: Library, options: Options, family: Family[P]) -> Iterator[str]:
    targets = library.targets(family.implementations, options)
    for backend in options.backends:
        own = [each for each in family.implementations if each.backend == backend]
        covered = {arch for each in own if each in targets for arch in targets[each].archs}
        left = [arch for arch in library.archs_of(backend, options) if arch not in covered]
        if own and left:
            listed = ", ".join(f"{i.name} takes {' '.join(i.archs)}" for i in own if i.archs)
            archs = ", ".join(map(str, left))
            yield f"{family.name} has no implementation for arch {archs}" + (
                listed and f" ({listed})"
            )
