"""Proves a table before it is written: its C++ must reach each kernel, and agree with Python.

The tests and assignments that the tracer wrote are few in kind, so Python can evaluate that very
text. This needs no compiler, and holds for a cross build too.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from itertools import islice
from types import SimpleNamespace
from typing import Any

from ..declare.implementation import Implementation
from ..errors import UserError
from .symbolic import MOST_INT
from .table import Function, Table
from .tracing import UNDECIDED, Branch

_MOST_NEIGHBOURS = 400

# As in lookup.h.j2.
_ARITHMETIC: dict[str, Any] = {
    "true": True,
    "false": False,
    "Int": int,
    "double": float,
    "floor_div": lambda a, b: a // b if b else 0,
    "floor_mod": lambda a, b: a % b if b else a,
    "floor_of": math.floor,
    "bit_length": int.bit_length,
    "power": lambda base, exponent: base ** max(0, min(exponent, 64)),
    "narrow": lambda x: max(-MOST_INT, min(x, MOST_INT)),
}
_OPERATORS = {"&&": "and", "||": "or", "{": "(", "}": ",)"}

_REFUSED = object()
_ADVICE = "A rule or a fold must depend on the values of its point alone"


def prove(table: Table) -> None:
    family, compiled = table.family, _Compiled(table)
    for kernel in table.kernels:
        own = kernel.implementation
        if rule := family.broken_rule(kernel.point, own.backend, own.name):
            raise UserError(f"kernel {kernel.name} breaks {rule}")
        for point in kernel.requested:
            if compiled.judge(point, own) != compiled.as_struct(kernel.point):
                raise UserError(
                    f"in the C++ tables, {family.selector([point])} would not reach {kernel.name}: "
                    f"{compiled.disagreement(point, own)}. {_ADVICE}"
                )
    for point, own in islice(_neighbours(table), _MOST_NEIGHBOURS):
        is_valid = not family.refusal(point, own.backend, own.name)
        right = compiled.as_struct(family.fold(point, own.name)) if is_valid else _REFUSED
        if compiled.judge(point, own) not in (right, UNDECIDED):
            raise UserError(
                f"the C++ tables would be wrong for {family.selector([point])} on {own.name}: "
                f"{compiled.disagreement(point, own)}. {_ADVICE}"
            )


def _neighbours(table: Table) -> Iterator[tuple[Any, Implementation]]:
    """Points that differ from a built one on one axis, from all over the table."""
    changes = [{axis.name: value} for axis in table.family.axes for value in axis.wildcard]
    step = math.ceil(len(table.kernels) * len(changes) / _MOST_NEIGHBOURS) or 1
    for kernel in table.kernels[::step]:
        for change in changes:
            yield replace(kernel.requested[0], **change), kernel.implementation


class _Compiled:
    """What the C++ of a table does."""

    def __init__(self, table: Table) -> None:
        self._table, self._axes = table, table.family.axes
        self._words = _OPERATORS | {
            table.literal(axis, value): str(code)
            for axis in self._axes
            for code, value in enumerate(axis.members)
        }
        self._function = cache(self._translate)

    def as_struct(self, point: Any) -> SimpleNamespace:
        codes = ((axis, axis.encode(getattr(point, axis.name))) for axis in self._axes)
        return SimpleNamespace(**{a.name: tuple(c) if a.is_array else c[0] for a, c in codes})

    def judge(self, point: Any, implementation: Implementation) -> object:
        """The folded struct, _REFUSED or UNDECIDED, as judge() of tables.cpp.j2 finds."""
        rules = [each for each in self._table.rules if implementation.name in each.holders]
        asked = folded = self.as_struct(point)
        answers = [self._outcome(rule, asked) for rule in rules]
        for fold in self._table.folds:
            if implementation.name in fold.holders and True not in answers:
                folded = self._folded(fold, folded)
                if folded is UNDECIDED:
                    return UNDECIDED
        for axis in self._table.family.closed_axes if True not in answers else ():
            values = (getattr(each, axis.name) for each in (asked, folded))
            if not any(map(axis.declares, values)):
                return _REFUSED
        if folded != asked:
            answers += [self._outcome(rule, folded) for rule in rules]
        return _REFUSED if True in answers else UNDECIDED if UNDECIDED in answers else folded

    def disagreement(self, point: Any, implementation: Implementation) -> str:
        """Names the first function whose C++ and Python differ on the way of a point."""
        family, name = self._table.family, implementation.name
        for rule in (each for each in family.unsupported if each.holds_for(name)):
            own = [f for f in self._table.rules if f.rule is rule and name in f.holders]
            for each in (point, family.fold(point, name)):
                outcome = self._outcome(own[0], self.as_struct(each)) if own else False
                if outcome is not bool(rule.applies(each, implementation.backend)):
                    return f"rule {rule.name} gives another answer there than in Python"
        for fold in (each for each in self._table.folds if name in each.holders):
            before, point = point, fold.rule.into(point)
            if self._folded(fold, self.as_struct(before)) != self.as_struct(point):
                return f"fold {fold.rule.name} gives another point there than in Python"
        return "its rules change their answers"

    def _folded(self, fold: Function, struct: Any) -> Any:
        assignments = self._outcome(fold, struct)
        if assignments is UNDECIDED:
            return UNDECIDED
        folded = SimpleNamespace(**vars(struct))
        for line in assignments:
            name, _, value = line.removeprefix("folded.").removesuffix(";").partition(" = ")
            setattr(folded, name, self._function(value)(struct))
        return folded

    def _outcome(self, function: Function, struct: SimpleNamespace) -> Any:
        tree = function.tree
        while isinstance(tree, Branch):
            tree = tree.yes if self._function(tree.test)(struct) else tree.no
        return tree

    def _translate(self, expression: str) -> Callable[[SimpleNamespace], Any]:
        text = re.sub(r"\w+(::\w+)+|&&|\|\||[{}]", lambda m: self._words[m[0]], expression)
        function: Callable[[SimpleNamespace], Any] = eval(f"lambda p: {text}", dict(_ARITHMETIC))
        return function
