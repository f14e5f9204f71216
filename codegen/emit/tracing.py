"""Compiles a rule or a fold from Python to C++, by running it down each of its branches.

The function gets a stand-in for a point. Reading a name or a flag from it opens a branch for each
value. An integer is read in the first of three ways that the function can work with:

1. as a symbolic Number, which holds for every value;
2. for a size, as each value up to twice the largest that the build knows;
3. as each value that the build knows.

The last two leave the other values undecided. So does an exception, but only if the function
raises it for a real point too, and then the caller is told in ``failures``.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ..declare.axis import Axis
from ..declare.rules import Fold, Unsupported
from ..errors import UserError
from .symbolic import NeedsValue, Run

_MOST_RUNS = 70_000

UNDECIDED = object()  # the outcome for values on which the function could not be run
_COPIED = object()

_Path = list[tuple[str, bool]]


class _Unknown(BaseException):
    """An integer is none of those that are tried. No handler in the traced function takes it."""


@dataclass
class Branch:
    """``if (test) yes else no``, where each side is a Branch or an outcome."""

    test: str
    yes: Any
    no: Any


class Tracer:
    """For the functions of one family. In its C++, ``p`` is the point."""

    def __init__(
        self,
        point: Any,
        axes: Sequence[Axis],
        known: Mapping[str, Sequence[Any]],
        literal: Callable[[Axis, Any], str],
    ) -> None:
        self._point, self._axes, self._known, self._literal = point, axes, known, literal
        self._stand_in = _stand_in_class(point, axes, self._read)
        self._run = Run(())
        self._values: dict[str, Any] = {}  # that this run has read
        self._integers = self._as_number
        self._listed_only: Collection[str] = ()
        self.guessed = False  # whether the last trace left some size to the third way
        self.failures: list[dict[str, Any]] = []  # the values for which its function raised
        self._name = ""  # of the rule that is being traced

    def test(self, rule: Unsupported[Any], backend: str, listed_only: Collection[str]) -> Any:
        """Its outcomes are True and False. No value but a known one is valid for `listed_only`."""
        self._name, self._listed_only = rule.name, listed_only
        return self._trace(lambda point: bool(rule.applies(point, backend)))

    def changes(self, fold: Fold[Any]) -> Any:
        """Its outcomes are tuples of C++ assignments to ``folded``."""
        self._name, self._listed_only = fold.name, ()
        return self._trace(lambda point: self._assignments(fold.into(point)))

    def _assignments(self, point: Any) -> tuple[str, ...]:
        is_stand_in = isinstance(point, self._stand_in)
        lines = []
        for axis in self._axes:
            if is_stand_in and axis.name not in point._changed:
                continue
            value = getattr(point, axis.name)
            text = self._literal(axis, value)
            read = self._values.get(axis.name, _COPIED)
            if read is _COPIED or text != self._literal(axis, read):
                lines.append(f"folded.{axis.name} = {text};")
        return tuple(lines)

    def _trace(self, function: Callable[[Any], Any]) -> Any:
        self.guessed = False
        for self._integers in (self._as_number, self._scanned):  # noqa: B020
            with suppress(NeedsValue):
                return _tree(self._runs(function, _MOST_RUNS))
        self._integers, self.guessed = self._as_known, True
        return _tree(self._runs(function, sys.maxsize))

    def _runs(self, function: Callable[[Any], Any], most: int) -> list[tuple[_Path, Any]]:
        runs: list[tuple[_Path, Any]] = []
        turns: list[bool] = []
        self.failures = []
        while len(runs) < most:
            self._run, self._values = Run(turns), {}
            try:
                outcome = function(self._stand_in())
            except _Unknown:
                outcome = UNDECIDED
            except Exception as error:  # such as a look-up of a value that an earlier rule refuses
                if self._integers == self._as_number and self._read_integers():
                    raise NeedsValue from None
                self._confirm(function, error)
                outcome = UNDECIDED
            runs.append((list(self._run.path.items()), outcome))
            turns = list(self._run.path.values())
            while turns and not turns[-1]:
                turns.pop()
            if not turns:
                return runs
            turns[-1] = False
        raise NeedsValue

    def _confirm(self, function: Callable[[Any], Any], error: Exception) -> None:
        """An exception that the stand-in alone brings about would hide kernels from C++."""
        values = dict(self._values)
        try:
            function(self._point(**{a.name: values.get(a.name, a.wildcard[0]) for a in self._axes}))
        except type(error):
            self.failures.append(values)
        else:
            raise UserError(
                f"rule {self._name} cannot be compiled to C++, as it raises {error!r} on a "
                "stand-in for a point: read the point's axes as attributes"
            ) from error

    def _read_integers(self) -> bool:
        return any(a.is_numeric and self._values.get(a.name) is not None for a in self._axes)

    def _read(self, axis: Axis) -> Any:
        if axis.name not in self._values:
            if not axis.is_numeric:
                *others, last = axis.members or axis.wildcard
                value = next((each for each in others if self._is(axis, each)), last)
            elif None in axis.wildcard and self._is(axis, None):
                value = None
            else:
                value = self._integers(axis)
            self._values[axis.name] = value
        return self._values[axis.name]

    def _is(self, axis: Axis, value: Hashable) -> bool:
        if not axis.is_array:
            return self._run.choose(f"p.{axis.name} == {self._literal(axis, value)}")
        parts = (f"p.{axis.name}[{at}] == {code}" for at, code in enumerate(axis.encode(value)))
        return self._run.choose(" && ".join(parts))

    def _as_number(self, axis: Axis) -> Any:
        if not axis.is_array:
            return self._run.field(f"p.{axis.name}")
        parts = (self._run.field(f"p.{axis.name}[{at}]") for at in range(axis.width))
        kind: Any = type(axis.wildcard[0])  # which may be a named tuple
        return tuple.__new__(kind, parts)

    def _scanned(self, axis: Axis) -> Any:
        if axis.is_array or axis.name in self._listed_only:
            return self._as_known(axis)
        sizes = [size for size in self._known[axis.name] if size is not None]
        low, high, name = min(1, *sizes), 2 * max(sizes), f"p.{axis.name}"
        if self._run.choose(f"{name} < {low} || {name} > {high}"):
            raise _Unknown
        while low < high:
            middle = (low + high) // 2
            low, high = (
                (low, middle) if self._run.choose(f"{name} <= {middle}") else (middle + 1, high)
            )
        return low

    def _as_known(self, axis: Axis) -> Any:
        for value in self._known[axis.name]:
            if self._is(axis, value):
                return value
        raise _Unknown


def _stand_in_class(point: Any, axes: Sequence[Axis], read: Callable[[Axis], Any]) -> type:
    """A subclass of a point's dataclass, whose fields are read only when they are used."""

    def field(axis: Axis) -> property:
        def get(self: Any) -> Any:
            if axis.name in self._changed:
                return self._changed[axis.name]
            # dataclasses.replace() reads every field that it keeps, which must open no branches.
            is_copied = sys._getframe(1).f_code.co_name in ("replace", "_replace")
            return _COPIED if is_copied else read(axis)

        return property(get)

    def initialise(self: Any, *values: object, **named: object) -> None:
        named |= zip((axis.name for axis in axes), values, strict=False)
        object.__setattr__(self, "_changed", {k: v for k, v in named.items() if v is not _COPIED})

    def fields(self: Any) -> dict[str, Any]:
        return {axis.name: getattr(self, axis.name) for axis in axes}

    def equals(self: Any, other: object) -> bool:
        same = (getattr(self, axis.name) == getattr(other, axis.name) for axis in axes)
        return isinstance(other, point) and all(same)

    methods = {"__init__": initialise, "__eq__": equals, "__hash__": point.__hash__}
    for_vars = {"__slots__": ("_changed",), "__dict__": property(fields)}
    return type(
        "Point", (point,), {**methods, **for_vars, **{axis.name: field(axis) for axis in axes}}
    )


def _tree(runs: Sequence[tuple[_Path, Any]], depth: int = 0) -> Any:
    """A test whose sides agree is left out."""
    path, outcome = runs[0]
    if len(path) == depth:
        return outcome
    yes, no = ([run for run in runs if run[0][depth][1] is side] for side in (True, False))
    branch = Branch(path[depth][0], _tree(yes, depth + 1), _tree(no, depth + 1))
    return branch.yes if branch.yes == branch.no else branch
