"""Why the points of a selector are in a plan, or out of it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..declare.family import Family, Implementation, Rule
from ..declare.term import Term
from ..errors import UserError
from ..select import selector
from ..select.selection import Judge, expand_all
from .planning import Plan

_UNSELECTED = Rule("unselected", "no source selects it, or a point that shares its kernel")
_NO_IMPLEMENTATION = Rule("no-implementation", "its family has none for the archs of this build")

# The names of the kernels of each folded point.
_Built = dict[tuple[Family[Any], Implementation], dict[Any, list[str]]]

_HEADINGS = {
    "selected": "in {}",
    "always": "in {}, as in every build",
    "folded": "in {}, on a kernel that was selected for another point",
    "not selected": "not in {}",
    "unsupported": "not in {}: unsupported",
}


@dataclass(frozen=True)
class Answer:
    status: str  # a key of _HEADINGS
    origins: tuple[str, ...]  # of the terms that selected or dropped it
    rules: tuple[Rule, ...]
    kernels: tuple[str, ...] = ()


def explain(plan: Plan, text: str) -> dict[Any, Answer]:
    library = plan.library
    terms = selector.parse(text, library.axes)
    if not terms:
        axis = library.axes[0]
        example = f"{axis.name}={axis.format(axis.wildcard[0])}"
        raise UserError(f"the selector is empty: give one such as {example!r}")
    exclusions = [library.matcher(term) for term in terms if term.excludes]
    points = [
        point
        for _, own in expand_all(library, terms, plan.options.settings)
        for point in own
        if not any(matches(point) for matches in exclusions)
    ]
    if not points:
        raise UserError("the selector excludes each of its own points")
    built: _Built = defaultdict(lambda: defaultdict(list))
    for kernel in plan.all_kernels:
        built[kernel.family, kernel.implementation][kernel.point].append(kernel.name)
    judge = Judge(library, plan.options)
    return {point: _answer(plan, judge, built, point) for point in library.ordered(points)}


def _answer(plan: Plan, judge: Judge, built: _Built, point: Any) -> Answer:
    family = plan.library.family_of(point)
    met: list[Rule] = []
    able: list[Implementation] = []
    usual = plan.library.share(family, family.implementations, plan.options)
    targets = plan.library.share(family, family.implementing(point), plan.options)
    for backend in plan.options.backends:
        own = [[each.name] for each in usual if each.backend == backend]
        met += filter(None, (family.refusal(point, backend, *names) for names in own or [[]]))
        able += [each for each in targets if each.backend == backend]
    if not able:
        return Answer("unsupported", (), tuple(dict.fromkeys(met)) or (_NO_IMPLEMENTATION,))

    kernels: tuple[str, ...] = ()
    for each in able:
        met += (fold for fold, _ in family.folding(point, each.name))
        folded = family.fold(point, each.name)
        served = family.serving(folded, each.name, built[family, each])
        kernels += tuple(built[family, each].get(served, ()))
        if served not in (None, folded):
            met += (rule for rule in family.to_built if rule.holds_for(each.name))
    rules = tuple({rule.name: rule for rule in met}.values())
    if family.always:
        return Answer("always", (), rules, kernels)
    if point in plan.selection.origins:
        return Answer("selected", tuple(plan.selection.origins[point]), rules, kernels)
    if kernels:
        return Answer("folded", (), rules, kernels)
    if point in plan.selection.dropped:
        rule, origin = plan.selection.dropped[point]
        return Answer("not selected", (origin,), (rule,))
    spelled_out = Term("", {k: (v,) for k, v in family.fields(point).items()})
    forbidden = judge.verdict(spelled_out, point)
    return Answer("not selected", (), (forbidden or _UNSELECTED,))


def as_data(plan: Plan, answers: Mapping[Any, Answer]) -> dict[str, object]:
    missing = [point for point, answer in answers.items() if answer.status == "not selected"]
    points = [
        {
            **plan.library.fields(point),
            "served": bool(answer.kernels),
            "status": answer.status,
            "origins": answer.origins,
            "rules": [{"rule": r.name, "kind": r.kind, "reason": r.reason} for r in answer.rules],
            "kernels": answer.kernels,
        }
        for point, answer in answers.items()
    ]
    return {"schema": 1, "points": points, "select": plan.library.selector(missing)}


def as_text(plan: Plan, answers: Mapping[Any, Answer], name: str) -> str:
    """Points with the same answer share a paragraph, whichever folds each of them took."""
    alike: dict[tuple[object, ...], list[Any]] = defaultdict(list)
    for point, answer in answers.items():
        rules = tuple(rule for rule in answer.rules if rule.kind != "folded")
        alike[list(_HEADINGS).index(answer.status), answer.origins, rules].append(point)

    paragraphs = []
    for _, points in sorted(alike.items(), key=lambda item: item[0][:1]):
        own = [answers[point] for point in points]
        lines = [_HEADINGS[own[0].status].format(name)]
        lines += (f"from {origin}" for origin in own[0].origins)
        lines += dict.fromkeys(str(rule) for answer in own for rule in answer.rules)
        lines += dict.fromkeys(f"kernel {kernel}" for answer in own for kernel in answer.kernels)
        terms = plan.library.selector(points).split("; ")
        paragraphs.append("\n".join([*terms, *(f"  {line}" for line in lines)]))
    return "\n\n".join(paragraphs)
