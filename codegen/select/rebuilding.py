"""The options of a build that holds what another does, and more."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..declare.family import Family
from ..declare.library import Library
from ..declare.option import Options
from .options import options_of
from .packing import pack
from .selection import Selection

# In characters. A command with a longer selector no longer reads as a line or two.
_LONG, _TOO_LONG = 160, 400
_MOST_GAPS = 20  # for each point of a term, among those that the term spells out


def options_for(
    manifest: Mapping[str, Any], select: str, backend: str | None = None, arch: str | None = None
) -> dict[str, str]:
    """The build options for what a manifest holds, plus a selector, a backend and an arch."""
    options, built = manifest["options"], manifest["selector"]
    settings = {
        "select": _joined("; ", pack(built) if len(built) > _TOO_LONG else built, select),
        "backends": _joined(",", *options["backends"], backend),
        "archs": _joined(";", *options["archs"], arch),
        # It may still be set in the shell, and would exclude the new kernel.
        "config": "none" if options.get("config") else "",
        **manifest["kept"],
    }
    return {name: text for name, text in settings.items() if text}


def _joined(separator: str, *parts: str | None) -> str:
    return separator.join(dict.fromkeys(filter(None, parts)))


def kept_options(library: Library, options: Options) -> dict[str, str]:
    """Those of a library's own that a command which adds kernels must set."""
    own = (each for each in options_of(library) if each.name in options.settings)
    kept = {each.name: each.kept(options.settings[each.name]) for each in own}
    return {name: text for name, text in kept.items() if text}


def selector_of(library: Library, selection: Selection) -> str:
    """A selector of exactly the selected points, with no exclusion, file or default in it."""
    exact = library.selector(selection.origins)
    if len(exact) <= _LONG:
        return exact
    products: dict[str, None] = {}
    rest = set(selection.origins)
    for points in selection.sources.values():
        for family, own in library.by_family(points).items():
            if term := _product_of(family, own, selection):
                products[term] = None
                rest.difference_update(own)
    return min(exact, _joined("; ", *products, library.selector(rest)), key=len)


def _product_of(family: Family[Any], points: Sequence[Any], selection: Selection) -> str | None:
    """One term for some points, if the rules refuse each other point that it spells out."""
    values = [list(dict.fromkeys(getattr(p, a.name) for p in points)) for a in family.axes]
    if family.not_selected or math.prod(map(len, values)) > _MOST_GAPS * len(points):
        return None
    backends = {each.backend for each in family.implementations}
    for row in itertools.product(*values):
        point = family.point(**dict(zip(family.axis, row, strict=True)))
        if point not in selection.origins and not all(family.refusal(point, b) for b in backends):
            return None
    return " ".join(_clauses(family, values))


def _clauses(family: Family[Any], values: Sequence[Sequence[Any]]) -> Iterator[str]:
    for axis, own in zip(family.axes, values, strict=True):
        is_all = len(own) > 1 and axis.name != "op" and set(own) == set(axis.wildcard)
        yield f"{axis.name}={'*' if is_all else ','.join(map(axis.format, own))}"
