"""Reachability: a library's manifest, its dispatch and its errors must tell one story."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from ..declare.family import Implementation
from ..declare.library import Library
from ..declare.option import Options
from ..errors import UserError, unknown
from ..select.selection import select
from .inventory import Built, Inventory

_Call = Callable[..., str | Iterable[str]]


def check_dispatch(
    built: Inventory,
    implementation: str | Iterable[str],
    call: _Call,
    *,
    chosen: Collection[str] = (),
) -> None:
    """For a test. ``call(point)`` makes a real call, and returns the name of the kernel that ran.

    Each point that a built kernel serves must reach it, and each kernel must be reached. Any other
    point must raise: ValueError with the rule that refuses it, or a miss whose selector adds it.

    With a list of implementations, it is ``call(point, implementation)``. ``chosen`` names the axes
    that the library picks for itself: a call may then run any built kernel that agrees on the rest.
    It may also make several calls, and return all their names.
    """
    __tracebackhide__ = True
    known = {each.name: each for each in built.library.implementations}
    names = [implementation] if isinstance(implementation, str) else list(implementation)
    problems: list[str] = []
    for name in names:
        if name not in known:
            raise unknown("implementation", name, known)
        own = call if isinstance(implementation, str) else partial(_call_on, call, name)
        found = _Check(built, known[name], own, chosen).problems()
        problems += (f"{name}: {problem}" if len(names) > 1 else problem for problem in found)
    if problems:
        raise AssertionError("\n".join(problems))


def _call_on(call: _Call, implementation: str, point: Any) -> str | Iterable[str]:
    return call(point, implementation)


@dataclass(frozen=True)
class _Check:
    built: Inventory
    implementation: Implementation
    call: _Call
    chosen: Collection[str]

    def problems(self) -> Iterator[str]:
        library, name = self.built.library, self.implementation.name
        # Such a family's calls rightly run on another implementation of the backend.
        elsewhere = [
            family
            for family in library.families
            if all(each.name != name for each in family.implementations)
            and any(each.backend == self.implementation.backend for each in family.implementations)
        ]
        every = [*self.built.requested, *(p for f in library.families for p in f.points())]
        reached: set[str] = set()
        for point in library.ordered(every):
            if library.family_of(point) not in elsewhere and (problem := self._try(point, reached)):
                yield f"{library.selector([point])}: {problem}"
        own = [k.name for k in self.built.kernels.values() if k.implementation.name == name]
        yield from (f"no call reached {kernel}" for kernel in own if kernel not in reached)
        if not own:
            yield f"no kernel is built for {name}"

    def _try(self, point: Any, reached: set[str]) -> str | None:
        library, own = self.built.library, self.implementation
        rule = library.family_of(point).refusal(point, own.backend, own.name)
        serving = [] if rule else self.built.candidates(point, own.name)
        try:
            result = self.call(point)
        except ValueError as error:
            is_right = rule and (rule.name in str(error) or self.chosen)
            return None if is_right else f"raised {error!r}"
        except RuntimeError as error:
            # One from C++ has its selector in its text.
            in_text = re.search(r"no kernel for (.+?) on ", str(error))
            hint = getattr(error, "select", in_text and in_text[1])
            if hint is None:
                raise
            if serving or (rule and not self.chosen):
                return f"raised {error!r}"
            return None if self.chosen else _wrong_with_selector(library, point, hint)
        ran = [result] if isinstance(result, str) else list(result)
        reached.update(ran)
        wrong = [name for name in ran if not self._may_run(name, point, serving)]
        return f"ran {', '.join(wrong) or 'nothing'}" if wrong or not ran else None

    def _may_run(self, name: str, point: Any, serving: Collection[Built]) -> bool:
        kernel = self.built.kernels.get(name)
        if kernel is None or kernel.family is not self.built.library.family_of(point):
            return False
        family, own = kernel.family, kernel.implementation
        picked = {axis: getattr(kernel.point, axis) for axis in self.chosen if axis in family.axis}
        meant = family.point(**{**family.fields(point), **picked})
        if own.name != self.implementation.name and serving:
            return False  # it may fall back on another implementation, but only for want of its own
        is_valid = not family.refusal(meant, own.backend, own.name)
        return is_valid and kernel in self.built.candidates(meant, own.name)


def wrong_with_hint(library: Library, point: Any, miss: Any) -> str | None:
    return _wrong_with_selector(library, point, miss.select)


def _wrong_with_selector(library: Library, point: Any, text: str) -> str | None:
    try:
        added = select(library, Options(text, library.backends)).origins
    except UserError as error:
        return f"the selector {text!r} is refused: {error}"
    # A call may have asked for a size that folds into the point's own.
    fold = library.family_of(point).fold
    served = (fold(each) for each in added if library.family_of(each) is library.family_of(point))
    return (
        None
        if point in added or fold(point) in served
        else f"the selector {text!r} would not add it"
    )
