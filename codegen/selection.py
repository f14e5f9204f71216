"""From options to points: expand the terms of every source, and prune them by named rules."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from . import selector
from .axis import Settings
from .errors import UserError, notice
from .family import Rule
from .library import Library
from .options import Options
from .selector import MAX_COMBINATIONS, Term

EXCLUDED = Rule("excluded", "a term that starts with ! matches")


@dataclass(frozen=True)
class Selection:
    """An origin names a term, with its file and line if it has them."""

    origins: Mapping[Any, list[str]]  # of each selected point, in the library's order
    sources: Mapping[str, list[Any]]  # the selected points of each origin
    dropped: Mapping[Any, tuple[Rule, str]]  # the rule, and the origin of the term it met


def select(library: Library, options: Options) -> Selection:
    """Sources add up, and exclusions apply last."""
    terms = [
        term
        for given in options.added_up("select", ";")
        for term in selector.parse(given.text, library.axes, given.where)
    ]
    terms += library.terms(options)
    origins: dict[Any, list[str]] = defaultdict(list)
    dropped: dict[Any, tuple[Rule, str]] = {}
    sources: dict[str, list[Any]] = {}
    for term, points in expand_all(library, terms, options.settings):
        verdicts = {point: verdict(library, options, term, point) for point in points}
        _report_emptiness(library, term, verdicts)
        sources[term.origin] = []
        for point, rule in verdicts.items():
            if rule:
                dropped[point] = rule, term.origin
            elif not library.family_of(point).always:
                origins[point].append(term.origin)
    dropped = {point: why for point, why in dropped.items() if point not in origins}

    for term in filter(lambda term: term.excludes, terms):
        matched = dict.fromkeys(filter(term.matches, origins), (EXCLUDED, term.origin))
        if not matched:
            notice(f"{term.origin} excludes nothing that is selected")
        dropped |= matched
    kept = library.ordered(point for point in origins if point not in dropped)
    if origins and not kept:
        raise UserError(f"the selection yields no kernel: {EXCLUDED} every selected point")

    selected = {point: list(dict.fromkeys(origins[point])) for point in kept}
    for point, own in selected.items():
        for origin in own:
            sources[origin].append(point)
    return Selection(selected, {origin: own for origin, own in sources.items() if own}, dropped)


def expand_all(
    library: Library, terms: Iterable[Term], settings: Settings
) -> list[tuple[Term, list[Any]]]:
    """The points of each term that includes, or else those of the default selection."""
    inclusions = [term for term in terms if not term.excludes]
    expanded, room = [], MAX_COMBINATIONS
    for term in inclusions or [Term("the default selection", {})]:
        points = points_of(library, term, settings, room)
        room -= len(points)
        expanded.append((term, points))
    return expanded


def points_of(
    library: Library, term: Term, settings: Settings, room: int = MAX_COMBINATIONS
) -> list[Any]:
    """Every point that a term spells out, valid or not."""
    points: list[Any] = []
    for family, part in library.split(term).items():
        rows = selector.expand(part, family.axes, settings, room - len(points))
        points += (family.point(**row) for row in rows)
    return points


def verdict(library: Library, options: Options, term: Term, point: Any) -> Rule | None:
    """The rule that drops a point of a term, if one does."""
    family = library.family_of(point)
    first, *others = options.backends
    refusal = family.refusal(point, first)
    if refusal and all(family.refusal(point, backend) for backend in others):
        return refusal
    return next((r for r in family.not_selected if r.applies(point, term, options.settings)), None)


def _report_emptiness(library: Library, term: Term, verdicts: Mapping[Any, Rule | None]) -> None:
    """A term that yields nothing is a mistake, and a named value that yields nothing may be."""

    def reasons(rules: Iterable[Rule | None]) -> str:
        return "; ".join(map(str, dict.fromkeys(rules)))

    kept = [point for point, rule in verdicts.items() if rule is None]
    if not kept:
        message = f"{term.origin} yields no kernel: {reasons(verdicts.values())}"
        if not term.optional:
            raise UserError(message)
        notice(message)
        return
    for axis in library.axes:
        named = term.named.get(axis.name, ())
        fruitful = {getattr(point, axis.name, None) for point in kept} if named else ()
        for value in (value for value in named if value not in fruitful):
            clause = Term(term.origin, {axis.name: (value,)})
            if why := reasons(rule for point, rule in verdicts.items() if clause.matches(point)):
                notice(f"{axis.name}={axis.format(value)} yields no kernel in {term.origin}: {why}")
