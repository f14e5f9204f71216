"""From options to kernels: expand the terms, prune by named rules, and fold."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from . import selector
from .archs import Target
from .cost import Cost
from .errors import UserError, notice
from .family import Family, Implementation, Kernel, P, Rule
from .library import Library
from .options import Options
from .selector import Term

EXCLUDED = Rule("excluded", "a term that starts with ! matches")


@dataclass(frozen=True)
class Plan:
    library: Library
    options: Options
    requested: Sequence[Any]  # valid on at least one backend, before folding
    kernels: Sequence[Kernel[Any]]  # of the requested points
    always: Sequence[Kernel[Any]]  # of the families that are in every build
    targets: Mapping[str, Target]  # of the CUDA implementations, by name
    pruned: Mapping[Rule, int]  # how many points each rule took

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
    requested, pruned = _select(library, options)
    targets = _targets(library.implementations, options)
    kernels, always = [], []
    for family, points in library.by_family(requested).items():
        kernels += _kernels(family, points, options.backends, targets, pruned)
    for family in library.families:
        if family.always:
            always += _kernels(family, list(family.points()), options.backends, targets, Counter())
    by_kind = sorted((+pruned).items(), key=lambda item: (item[0].kind, item[0].name))
    return Plan(library, options, requested, kernels, always, targets, dict(by_kind))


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
            Kernel(family.kernel_name(key, each.name), family, each, key, tuple(own))
            for each in family.implementations
            if each.backend == backend and (backend != "cuda" or each.name in targets)
            for key, own in served.items()
        )
    return kernels


def _select(library: Library, options: Options) -> tuple[list[Any], Counter[Rule]]:
    """Sources add up, and exclusions apply last."""
    terms = selector.parse(options.select, library.axes) + library.terms(options.settings)
    inclusions = [term for term in terms if not term.excludes]
    kept: set[Any] = set()
    dropped: dict[Any, Rule] = {}
    for term in inclusions or [Term("the default selection", {})]:
        for point, rule in _judge(library, options, term).items():
            if rule:
                dropped[point] = rule
            elif not library.family_of(point).always:
                kept.add(point)
    pruned = Counter(rule for point, rule in dropped.items() if point not in kept)

    excluded: set[Any] = set()
    for term in filter(lambda term: term.excludes, terms):
        matched = set(filter(term.matches, kept))
        if not matched:
            notice(f"{term.origin} excludes nothing that is selected")
        excluded |= matched
    if kept and excluded == kept:
        raise UserError(f"the selection yields no kernel: {EXCLUDED} every selected point")
    pruned[EXCLUDED] = len(excluded)
    return library.ordered(kept - excluded), pruned


def _judge(library: Library, options: Options, term: Term) -> dict[Any, Rule | None]:
    """Each point of a term, with the rule that drops it or None."""

    def verdict(family: Family[P], point: P) -> Rule | None:
        refusals = [family.refusal(point, backend) for backend in options.backends]
        if all(refusals):
            return refusals[0]
        unwanted = (r for r in family.not_selected if r.applies(point, term, options.settings))
        return next(unwanted, None)

    verdicts = {}
    for family, part in library.split(term).items():
        for row in selector.expand(part, family.axes, options.settings):
            point = family.point(**row)
            verdicts[point] = verdict(family, point)

    def why(points: Sequence[Any]) -> str:
        rules = dict.fromkeys(verdicts[point] for point in points)
        return "" if None in rules else "; ".join(map(str, rules))

    if reasons := why(list(verdicts)):
        raise UserError(f"{term.origin} yields no kernel: {reasons}")
    for axis in library.axes:
        for value in term.named.get(axis.name, ()):
            clause = Term(term.origin, {axis.name: (value,)})
            if reasons := why(list(filter(clause.matches, verdicts))):
                text = f"{axis.name}={axis.format(value)}"
                notice(f"{text} yields no kernel in {term.origin}: {reasons}")
    return verdicts


def _targets(implementations: Sequence[Implementation], options: Options) -> dict[str, Target]:
    claimed = {implementation.arch for implementation in implementations}
    targets = {}
    for implementation in implementations:
        own = implementation.arch
        archs = tuple(a for a in options.archs if (a == own if own else a not in claimed))
        if implementation.backend == "cuda" and archs:
            targets[implementation.name] = Target(archs, portable=own is None)
    return targets
