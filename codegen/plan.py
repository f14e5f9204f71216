"""From options to kernels: expand the terms, prune by named rules, and fold."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Generic

from . import selector
from .archs import Target
from .errors import UserError, notice
from .family import Cost, Family, Implementation, Kernel, P, Rule
from .options import Options
from .selector import Term

EXCLUDED = Rule("excluded", "a term that starts with ! matches")


@dataclass(frozen=True)
class Plan(Generic[P]):
    family: Family[P]
    options: Options
    requested: Sequence[P]  # valid on at least one backend, before folding
    kernels: Sequence[Kernel[P]]
    targets: Mapping[str, Target]  # of the CUDA implementations, by name
    pruned: Mapping[Rule, int]  # how many points each rule took

    @property
    def estimate(self) -> Cost:
        family = self.family
        costs = [family.base_cost, *(family.backend_costs[name] for name in self.options.backends)]
        for kernel in self.kernels:
            target = self.targets.get(kernel.implementation.name)
            costs += [family.cost(kernel)] * (len(target.archs) if target else 1)
        return Cost(
            round(sum(cost.cpu_seconds for cost in costs)),
            max(cost.peak_memory_mb for cost in costs),
            round(sum(cost.binary_mb for cost in costs), 1),
        )


def make_plan(family: Family[P], options: Options) -> Plan[P]:
    requested, pruned = _select(family, options)
    points = requested
    for fold in family.folds:
        folded = [fold.into(point) for point in points]
        pruned[fold] = sum(a != b for a, b in zip(points, folded, strict=True))
        points = folded

    targets = _targets(family.implementations, options)
    kernels: list[Kernel[P]] = []
    for implementation in family.implementations:
        backend = implementation.backend
        if backend not in options.backends:
            continue
        if backend == "cuda" and implementation.name not in targets:
            continue
        served: dict[P, list[P]] = defaultdict(list)
        for point, folded_point in zip(requested, points, strict=True):
            if rule := family.refusal(point, backend):
                pruned[rule] += 1
            else:
                served[folded_point].append(point)
        kernels += (
            Kernel(family.kernel_name(key, implementation.name), implementation, key, tuple(own))
            for key, own in served.items()
        )
    by_kind = sorted((+pruned).items(), key=lambda item: (item[0].kind, item[0].name))
    return Plan(family, options, requested, kernels, targets, dict(by_kind))


def _select(family: Family[P], options: Options) -> tuple[list[P], Counter[Rule]]:
    """Sources add up, and exclusions apply last."""
    terms = selector.parse(options.select, family.axes) + family.terms(options.settings)
    inclusions = [term for term in terms if not term.excludes]
    kept: set[P] = set()
    dropped: dict[P, Rule] = {}
    for term in inclusions or [Term("the default selection", {})]:
        for point, rule in _judge(family, options, term).items():
            if rule is None:
                kept.add(point)
            else:
                dropped[point] = rule
    pruned = Counter(rule for point, rule in dropped.items() if point not in kept)

    excluded: set[P] = set()
    for term in filter(lambda term: term.excludes, terms):
        matched = set(filter(term.matches, kept))
        if not matched:
            notice(f"{term.origin} excludes nothing that is selected")
        excluded |= matched
    if excluded == kept:
        raise UserError(f"the selection yields no kernel: {EXCLUDED} every selected point")
    pruned[EXCLUDED] = len(excluded)
    return family.ordered(kept - excluded), pruned


def _judge(family: Family[P], options: Options, term: Term) -> dict[P, Rule | None]:
    """Each point of a term, with the rule that drops it or None."""

    def verdict(point: P) -> Rule | None:
        refusals = [family.refusal(point, backend) for backend in options.backends]
        if all(refusals):
            return refusals[0]
        unwanted = (r for r in family.not_selected if r.applies(point, term, options.settings))
        return next(unwanted, None)

    rows = selector.expand(term, family.axes, options.settings)
    verdicts = {point: verdict(point) for point in (family.point(**row) for row in rows)}

    def why(points: Sequence[P]) -> str:
        rules = dict.fromkeys(verdicts[point] for point in points)
        return "" if None in rules else "; ".join(map(str, rules))

    if reasons := why(list(verdicts)):
        raise UserError(f"{term.origin} yields no kernel: {reasons}")
    for axis in family.axes:
        for value in term.named.get(axis.name, ()):
            if reasons := why([p for p in verdicts if getattr(p, axis.name) == value]):
                clause = f"{axis.name}={axis.format(value)}"
                notice(f"{clause} yields no kernel in {term.origin}: {reasons}")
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
