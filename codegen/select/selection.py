"""From options to points: expand the terms of every source, and prune them by named rules."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ..declare.axis import Settings
from ..declare.family import Family
from ..declare.library import Library
from ..declare.option import Options
from ..declare.rules import Rule, Undeclared
from ..declare.term import Term
from ..errors import UserError, notice
from . import selector
from .models import load_config
from .options import MODEL
from .selector import MAX_COMBINATIONS

_MAX_TERMS = 5000

EXCLUDED = Rule("excluded", "a term that starts with ! matches")


@dataclass(frozen=True)
class Selection:
    """An origin names a term, with its file and line if it has them."""

    origins: Mapping[Any, list[str]]  # of each selected point, in the library's order
    sources: Mapping[str, list[Any]]  # the selected points of each origin
    dropped: Mapping[Any, tuple[Rule, str]]  # the rule, and the origin of the term it met
    pinned: Collection[Any] = ()  # the points whose term names a tuned axis
    excludes: Callable[[Any], bool] = lambda _: False  # of any point, selected or not


def select(library: Library, options: Options) -> Selection:
    """Sources add up, and exclusions apply last."""
    texts = list(options.added_up("select", ";"))
    if len(texts) > _MAX_TERMS:
        raise UserError(f"the selection has more than the limit of {_MAX_TERMS:,} terms")
    terms = [term for text in texts for term in selector.parse(text.text, library.axes, text.where)]
    terms += library.terms(options)
    terms += _model_terms(library, options)
    judge = Judge(library, options)
    origins: dict[Any, list[str]] = defaultdict(list)
    dropped: dict[Any, tuple[Rule, str]] = {}
    sources: dict[str, list[Any]] = {}
    pinned = set()
    for term, points in expand_all(library, terms, options.settings):
        verdicts = {point: judge.verdict(term, point) for point in points}
        _report_emptiness(library, term, verdicts)
        sources[term.origin] = []
        for point, rule in verdicts.items():
            if rule:
                dropped[point] = rule, term.origin
            elif not (family := library.family_of(point)).always:
                origins[point].append(term.origin)
                if any(map(term.gives, family.tuned_axes)):
                    pinned.add(point)
    dropped = {point: why for point, why in dropped.items() if point not in origins}

    exclusions = [(term, library.matcher(term)) for term in terms if term.excludes]
    for term, matches in exclusions:
        matched = dict.fromkeys(filter(matches, origins), (EXCLUDED, term.origin))
        if not matched:
            notice(f"{term.origin} excludes nothing that is selected")
        dropped |= matched
    kept = library.ordered(point for point in origins if point not in dropped)
    if origins and not kept:
        raise UserError(f"the selection yields no kernel: {EXCLUDED} every selected point")

    _report_empty_families(library, terms, [*origins, *dropped])
    selected = {point: list(dict.fromkeys(origins[point])) for point in kept}
    for point, own in selected.items():
        for origin in own:
            sources[origin].append(point)
    return Selection(
        selected,
        {origin: own for origin, own in sources.items() if own},
        dropped,
        pinned,
        lambda point: any(matches(point) for _, matches in exclusions),
    )


def _model_terms(library: Library, options: Options) -> Iterator[Term]:
    if library.from_model is None:
        return
    for model in options.added_up(MODEL.name, ","):
        origin = f"{model.where}model {model.text!r}"
        try:
            needed = library.from_model(load_config(model))
        except KeyError as error:
            raise UserError(f"{origin}: its config has no {error}") from None
        except UserError as error:
            raise UserError(f"{origin}: {error}") from None
        terms = selector.parse(needed, library.axes, f"{origin}: ")
        if not terms:
            raise UserError(f"{origin} needs no kernel of {library.name}")
        yield from terms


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


class Judge:
    """Applies the rules of the implementations that can run on a build's archs."""

    def __init__(self, library: Library, options: Options) -> None:
        self._library, self._settings = library, options.settings
        self._places: dict[Family[Any], dict[str, list[str]]] = {}
        for family in library.families:
            able = library.able(family, options)
            self._places[family] = {
                backend: [each.name for each in able if each.backend == backend]
                for backend in options.backends
            }

    def verdict(self, term: Term, point: Any) -> Rule | None:
        """The rule that drops a point of a term, if one does."""
        family = self._library.family_of(point)
        refusals = (family.refusal(point, b, *own) for b, own in self._places[family].items())
        first = next(refusals)
        if first and all(refusals):
            return first
        return next(
            (r for r in family.not_selected if r.applies(point, term, self._settings)), None
        )


def _report_empty_families(library: Library, terms: Iterable[Term], points: Iterable[Any]) -> None:
    """Families may read a word differently, so a term that was meant for all may miss one."""
    reached = {*library.by_family(points), *(each for each in library.families if each.always)}
    for term in terms if len(reached) < len(library.families) else ():
        passed_over = {} if term.excludes else library.passed_over(term)
        for family, reason in passed_over.items():
            if family not in reached:
                notice(f"{term.origin} leaves family {family.name} with no kernel: {reason}")
                reached.add(family)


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
    # Families may read a word differently, so values are compared as they are spelled.
    outcomes: dict[tuple[str, str], list[Rule | None]] = defaultdict(list)
    parts = library.split(term)
    for family, points in library.by_family(verdicts).items():
        for axis in family.axes:
            named = parts[family].named.get(axis.name, ())
            own = {value: outcomes[axis.name, axis.format(value)] for value in named}
            for point in points if own else ():
                own.get(getattr(point, axis.name), []).append(verdicts[point])
    for (name, word), rules in outcomes.items():
        if rules and all(rules):
            message = f"{name}={word} yields no kernel in {term.origin}: {reasons(rules)}"
            if any(isinstance(r, Undeclared) and r.name == f"{name}-values" for r in rules):
                raise UserError(message)
            notice(message)
