"""Reachability: a library's manifest, its dispatch and its errors must tell one story."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

from ..declare.axis import Axis
from ..declare.family import Implementation
from ..declare.library import Library
from ..declare.option import Options
from ..errors import UserError, unknown
from ..select.selection import select
from .comparison import difference
from .inventory import Built, Inventory

_Call = Callable[..., Any]
_Tolerance = float | Callable[[Any], float]

_MOST_STEPS = 64  # in search of a size that the rules allow


def check_dispatch(
    built: Inventory,
    implementation: str | Iterable[str],
    call: _Call,
    *,
    chosen: Collection[str] = (),
    reference: Callable[[Any], Any] | None = None,
    rtol: _Tolerance = 1e-5,
    atol: _Tolerance = 1e-8,
) -> None:
    """For a test. ``call(point)`` makes a real call, and returns the name of the kernel that ran.

    Each point that a built kernel serves must reach it, sizes that round up to it included, and
    each kernel must be reached. Any other point must raise: ValueError with the rule that refuses
    it, or a miss whose selector adds it.

    With a list of implementations, it is ``call(point, implementation)``. ``chosen`` names the axes
    that the library picks for itself: a call may then run any built kernel that agrees on the rest.
    It may also make several calls, and return all their names.

    With ``reference``, a call returns a pair of that and its result, which must be close to
    ``reference(point)``. Either tolerance may be a function of the point.
    """
    __tracebackhide__ = True
    known = {each.name: each for each in built.library.implementations}
    names = [implementation] if isinstance(implementation, str) else list(implementation)
    problems: list[str] = []

    def compare(point: Any, result: Any) -> str | None:
        assert reference
        relative, absolute = (each(point) if callable(each) else each for each in (rtol, atol))
        return difference(result, reference(point), relative, absolute)

    for name in names:
        if name not in known:
            raise unknown("implementation", name, known)
        own = call if isinstance(implementation, str) else partial(_call_on, call, name)
        found = _Check(built, known[name], own, chosen, compare if reference else None).problems()
        problems += (f"{name}: {problem}" if len(names) > 1 else problem for problem in found)
    if problems:
        raise AssertionError("\n".join(problems))


def _call_on(call: _Call, implementation: str, point: Any) -> Any:
    return call(point, implementation)


@dataclass(frozen=True)
class _Check:
    built: Inventory
    implementation: Implementation
    call: _Call
    chosen: Collection[str]
    compare: Callable[[Any, Any], str | None] | None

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
        every += self._rounded()
        reached: set[str] = set()
        for point in library.ordered(every):
            if library.family_of(point) not in elsewhere and (problem := self._try(point, reached)):
                yield f"{library.selector([point])}: {problem}"
        own = [k.name for k in self.built.kernels.values() if k.implementation.name == name]
        yield from (f"no call reached {kernel}" for kernel in own if kernel not in reached)
        if not own:
            yield f"no kernel is built for {name}"

    def _rounded(self) -> Iterator[Any]:
        """For each size of each kernel, one just under it and one far down, if it serves them."""
        for kernel in self.built.kernels.values():
            if kernel.implementation.name != self.implementation.name or not kernel.family.steps:
                continue
            for axis in kernel.family.axes:
                if axis.is_numeric and axis.name not in self.chosen:
                    for values in _smaller(axis, getattr(kernel.point, axis.name)):
                        points = (replace(kernel.point, **{axis.name: v}) for v in values)
                        yield from islice((p for p in points if self._is_served(p)), 1)

    def _is_served(self, point: Any) -> bool:
        family, own = self.built.library.family_of(point), self.implementation
        try:
            is_valid = not family.refusal(point, own.backend, own.name)
        except LookupError:  # a rule that knows listed sizes alone, of which the build has told
            return False
        return is_valid and bool(self.built.candidates(point, own.name))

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
        if self.compare and not (isinstance(result, tuple) and len(result) == 2):
            raise TypeError("with a reference, a call returns the kernel's name and its result")
        names, output = result if self.compare else (result, None)
        ran = [names] if isinstance(names, str) else list(names)
        reached.update(ran)
        wrong = [name for name in ran if not self._may_run(name, point, serving)]
        if wrong or not ran:
            return f"ran {', '.join(wrong) or 'nothing'}"
        problem = self.compare and self.compare(point, output)
        return f"{', '.join(ran)} is wrong: {problem}" if problem else None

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


def _smaller(axis: Axis, value: Any) -> Iterator[list[Any]]:
    """For each int of a value, a run down from it, and one up from near the listed size below."""
    for at, size in enumerate(axis.encode(value)):
        listed = (axis.encode(each)[at] for each in axis.wildcard)
        below = max((each for each in listed if 0 < each < size), default=0)
        far = below + max(1, (size - below) // 4)
        for sizes in (range(size - 1, below, -1), range(far, size)):
            own = sizes[:_MOST_STEPS]
            if axis.is_array:
                yield [tuple.__new__(type(value), (*value[:at], s, *value[at + 1 :])) for s in own]
            else:
                yield list(own)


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
