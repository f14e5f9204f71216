"""Puts the winners of a tuning in the place of the points whose tuned axes were left open."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

from ..declare.archs import Target
from ..declare.family import Family
from ..declare.implementation import Implementation
from ..declare.library import Library
from ..declare.option import Options
from ..declare.rules import Rule
from ..select.selection import Selection
from ..select.winners import Winners

OUTRUN = Rule("tuned", "another candidate won its tuning")


@dataclass(frozen=True)
class Tuned:
    """What the winners make of a build."""

    winners: Sequence[Winners] = ()  # that are for its points and archs
    spare: Sequence[Winners] = ()  # for its archs and other points, which may be added later
    # For a point of a tuned family, the implementations that it is built for.
    places: Mapping[Any, Collection[Implementation]] = field(default_factory=dict)

    def builds(self, point: Any, implementation: Implementation) -> bool:
        return point not in self.places or implementation in self.places[point]


def apply_winners(
    library: Library, options: Options, selection: Selection, winners: Sequence[Winners]
) -> tuple[Selection, Tuned]:
    """A selected point always brings its winners, so a rebuild that spells it out has them."""
    if not winners:
        return selection, Tuned()
    by_point: dict[tuple[Any, str], list[Winners]] = defaultdict(list)
    for each in winners:
        by_point[each.point, each.implementation].append(each)
    shares = cache(lambda family, able: library.share(family, able, options))

    @cache
    def targets(family: Family[Any], point: Any) -> dict[Implementation, Target]:
        return {} if selection.excludes(point) else shares(family, family.implementing(point))

    used: dict[object, Winners] = {}
    places: dict[Any, set[Implementation]] = defaultdict(set)

    def instead_of(family: Family[Any], point: Any) -> Iterator[Any]:
        for each, target in targets(family, point).items():
            untuned = {str(arch) for arch in target.archs} or {""}
            tuned = by_point.get((family.untuned(family.fold(point, each.name)), each.name), ())
            kept = []
            for entry in [entry for entry in tuned if entry.arch in untuned]:
                won = (replace(point, **pick.values) for pick in entry.picks)
                if valid := [winner for winner in won if each in targets(family, winner)]:
                    used[entry.key] = entry
                    untuned.discard(entry.arch)
                    kept += valid
            for own in (*kept, *[point] * bool(untuned or point in selection.pinned)):
                places[own].add(each)
                yield own

    origins: dict[Any, dict[str, None]] = defaultdict(dict)
    for point, own in selection.origins.items():
        family = library.family_of(point)
        for each in (list(instead_of(family, point)) if family.tuning else []) or [point]:
            origins[each] |= dict.fromkeys(own)
    archs = {"", *map(str, options.archs)}
    spare = [each for each in winners if each.key not in used and each.arch in archs]
    tuned = Tuned(list(used.values()), spare, dict(places))
    return _with_origins(library, selection, origins), tuned


def _with_origins(
    library: Library, selection: Selection, origins: Mapping[Any, Collection[str]]
) -> Selection:
    ordered = {point: list(origins[point]) for point in library.ordered(origins)}
    sources: dict[str, list[Any]] = {origin: [] for origin in selection.sources}
    for point, own in ordered.items():
        for origin in own:
            sources[origin].append(point)
    outrun = {point: (OUTRUN, own[0]) for point, own in selection.origins.items()}
    dropped = {p: why for p, why in {**selection.dropped, **outrun}.items() if p not in ordered}
    return replace(selection, origins=ordered, sources=sources, dropped=dropped)
