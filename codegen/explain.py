"""Why the points of a selector are in a plan, or out of it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from . import selector
from .errors import UserError
from .family import Rule
from .plan import Plan
from .selection import expand_all, verdict

_UNSELECTED = Rule("unselected", "no source selects it, or a point that shares its kernel")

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
        raise UserError("the selector is empty: give one such as 'op=decode head_dim=128'")
    exclusions = [term for term in terms if term.excludes]
    points = [
        point
        for _, own in expand_all(library, terms, plan.options.settings)
        for point in own
        if not any(term.matches(point) for term in exclusions)
    ]
    if not points:
        raise UserError("the selector excludes each of its own points")
    built: dict[tuple[Any, str], list[str]] = defaultdict(list)
    for kernel in plan.units:
        built[kernel.point, kernel.implementation.backend].append(kernel.name)
    return {point: _answer(plan, built, point) for point in library.ordered(points)}


def _answer(plan: Plan, built: Mapping[tuple[Any, str], list[str]], point: Any) -> Answer:
    family = plan.library.family_of(point)
    refusals = {backend: family.refusal(point, backend) for backend in plan.options.backends}
    rules = tuple(dict.fromkeys(filter(None, refusals.values())))
    if all(refusals.values()):
        return Answer("unsupported", (), rules)

    folded = point
    for fold in family.folds:
        before, folded = folded, fold.into(folded)
        rules += (fold,) if folded != before else ()
    backends = (backend for backend, refusal in refusals.items() if not refusal)
    kernels = tuple(name for backend in backends for name in built.get((folded, backend), ()))
    if family.always:
        return Answer("always", (), rules, kernels)
    if point in plan.selection.origins:
        return Answer("selected", tuple(plan.selection.origins[point]), rules, kernels)
    if kernels:
        return Answer("folded", (), rules, kernels)
    if point in plan.selection.dropped:
        rule, origin = plan.selection.dropped[point]
        return Answer("not selected", (origin,), (rule,))
    spelled_out = selector.Term("", {k: (v,) for k, v in family.fields(point).items()})
    forbidden = verdict(plan.library, plan.options, spelled_out, point)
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
