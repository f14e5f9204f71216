"""One family's dispatch table, in the pieces of C++ that its templates put together."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any

from ..declare import names
from ..declare.axis import Axis, camel
from ..declare.family import Family, Implementation, Kernel
from ..declare.rules import Rule, Undeclared
from ..errors import UserError, notice
from .symbolic import MOST_INT, Number
from .tracing import UNDECIDED, Branch, Tracer

_MOST_TRIED = 500  # of the points that share the values on which a function raised
_TABLE_MEMBERS = ("Point", "Kernel", "Launcher", "Feature", "Implementation", "Kernels")


@dataclass(frozen=True)
class Function:
    """A rule or a fold in C++."""

    name: str
    rule: Any
    tree: Any  # as the tracer gives it
    holders: Sequence[str]  # the implementations that it holds for
    condition: str  # the same, as a test of `implementation`

    @property
    def lines(self) -> list[str]:
        return list(_statements(self.tree))


@dataclass(frozen=True)
class Table:
    family: Family[Any]
    kernels: Sequence[Kernel[Any]]  # in the order of the manifest
    implementations: Sequence[Implementation]  # of the library

    @property
    def type(self) -> str:
        return f"{camel(self.family.name)}Table"

    def enum(self, axis: Axis) -> str:
        if axis.enum:
            return axis.enum.name
        name = camel(axis.name)
        taken = (*_TABLE_MEMBERS, axis.name, *["Shape"] * bool(self.family.tuning))
        return f"{name}Value" if name in taken else name

    def field_type(self, axis: Axis) -> str:
        if axis.members:
            return self.enum(axis)
        if axis.is_array:
            return f"std::array<int, {axis.width}>"
        return "bool" if axis.is_bool else "int"

    def literal(self, axis: Axis, value: Any) -> str:
        if axis.members:
            scope = "" if axis.enum else f"{self.type}::"
            return f"{scope}{self.enum(axis)}::k{axis.enumerator(value)}"
        if axis.is_bool:
            return names.literal(bool(value))
        if axis.is_array:
            return f"{{{', '.join(map(_integer, value))}}}"
        return _integer(value)

    def point(self, point: Any) -> str:
        fields = (self.literal(axis, getattr(point, axis.name)) for axis in self.family.axes)
        return f"{{{', '.join(fields)}}}"

    @property
    def candidates(self) -> list[str]:
        """A point for each, in which only the tuned axes count."""
        some = next(self.family.points())
        return [self.point(replace(some, **values)) for values in self.family.candidates]

    @property
    def key(self) -> list[str]:
        """The ints of the point ``p``, as Family.encode gives them."""
        return [
            f"p.{axis.name}[{at}]" if axis.is_array else f"static_cast<int>(p.{axis.name})"
            for axis in self.family.axes
            for at in range(axis.width)
        ]

    @property
    def order(self) -> list[int]:
        """The rows, sorted by implementation and key."""
        ranks = [each.name for each in self.implementations]
        keys = [
            (ranks.index(k.implementation.name), self.family.encode(k.point)) for k in self.kernels
        ]
        return sorted(range(len(keys)), key=keys.__getitem__)

    @property
    def lacking(self) -> list[tuple[str, str]]:
        """Each implementation that the family does not have, with its rule."""
        own = self.family.implementations
        return [
            (camel(each.name), self.family.lacking(place).because)
            for each in self.implementations
            if all(each.name != other.name for other in own)
            for place in [
                each.name if any(each.backend == i.backend for i in own) else each.backend
            ]
        ]

    @cached_property
    def rules(self) -> list[Function]:
        functions: list[Function] = []
        folding = "".join(line for fold in self.folds for line in fold.lines)
        unfolded = [a.name for a in self.family.closed_axes if f"folded.{a.name} =" not in folding]
        for rule in self.family.unsupported:
            holders = [i for i in self.family.implementations if rule.holds_for(i.name)]
            trees: dict[tuple[str, ...], Any] = {}
            on: dict[tuple[str, ...], list[str]] = defaultdict(list)
            for backend in dict.fromkeys(each.backend for each in holders):
                tree = self._tracer.test(rule, backend, unfolded)
                self._check_failures(rule)
                if tree is not False:
                    body = tuple(_statements(tree))
                    trees[body] = tree
                    on[body] += (each.name for each in holders if each.backend == backend)
            for body, tree in trees.items():
                functions.append(self._function(f"rule_{len(functions)}", rule, tree, on[body]))
        return functions

    @cached_property
    def folds(self) -> list[Function]:
        functions = []
        for at, fold in enumerate(self.family.steps):
            tree = self._tracer.changes(fold)
            self._check_failures(fold)
            if self._tracer.guessed:
                notice(f"C++ applies fold {fold.name} to selected sizes alone: see RoundUp")
            on = [each.name for each in self.family.implementations if fold.holds_for(each.name)]
            functions.append(self._function(f"fold_{at}", fold, tree, on))
        return functions

    def _function(self, name: str, rule: Rule, tree: Any, holders: Sequence[str]) -> Function:
        return Function(name, rule, tree, holders, self._condition(holders))

    def _check_failures(self, rule: Rule) -> None:
        """A function may raise only for points that never get to it."""
        family, unlisted = self.family, ""
        for values in self._tracer.failures:
            is_listed = all(family.axis[name].declares(value) for name, value in values.items())
            for point in islice(family.points(**values), _MOST_TRIED if is_listed else 1):
                try:
                    family.implementing(point)
                except Exception as error:
                    problem = f"rule {rule.name} raises {error!r} for {family.selector([point])}"
                    if is_listed:
                        raise UserError(problem) from error
                    unlisted = unlisted or problem
        if unlisted:
            notice(f"{unlisted}, so C++ finds no kernel for such sizes")

    @property
    def closed(self) -> list[tuple[Axis, str, str]]:
        """Each axis with a list of numbers, the test that ``p`` has one of them, and its rule."""
        return [
            (
                axis,
                " || ".join(self._equals(axis, v) for v in axis.wildcard),
                Undeclared.of(axis).because,
            )
            for axis in self.family.closed_axes
        ]

    def _equals(self, axis: Axis, value: Any) -> str:
        if not axis.is_array:
            return f"p.{axis.name} == {value}"
        return f"({' && '.join(f'p.{axis.name}[{at}] == {v}' for at, v in enumerate(value))})"

    @property
    def rounded(self) -> list[str]:
        """For each int of the key, the condition under which a larger one serves too."""
        return [
            " || ".join(self._condition(r.on) for r in self.family.to_built if r.axis == axis.name)
            or "false"
            for axis in self.family.axes
            for _ in range(axis.width)
        ]

    def _condition(self, implementations: Sequence[str] | None) -> str:
        if implementations is not None and not implementations:
            return "false"
        if implementations is None or {i.name for i in self.family.implementations} <= {
            *implementations
        }:
            return "true"
        tests = (f"implementation == Implementation::k{camel(name)}" for name in implementations)
        return f"({' || '.join(tests)})"

    @cached_property
    def _tracer(self) -> Tracer:
        family = self.family
        points = [
            each
            for kernel in self.kernels
            for point in kernel.requested
            for each in (point, *(p for _, p in family.folding(point, kernel.implementation.name)))
        ]
        known = {
            axis.name: list(
                dict.fromkeys((*axis.wildcard, *(getattr(p, axis.name) for p in points)))
            )
            for axis in family.axes
        }
        return Tracer(family.point, family.axes, known, self.literal)


def _integer(value: Any) -> str:
    if type(value) is Number:
        return f"narrow({value.text})"
    return str(max(-MOST_INT, min(int(value or 0), MOST_INT)))


def _statements(tree: Any) -> Iterator[str]:
    """C++ that returns an Answer."""
    while isinstance(tree, Branch):
        yes = list(_statements(tree.yes))
        if len(yes) == 1:
            yield f"if ({tree.test}) {yes[0]}"
        else:
            yield from (f"if ({tree.test}) {{", *(f"  {line}" for line in yes), "}")
        tree = tree.no
    if isinstance(tree, tuple):
        yield from tree
    yield "return kUndecided;" if tree is UNDECIDED else f"return k{'Yes' if tree else 'No'};"
