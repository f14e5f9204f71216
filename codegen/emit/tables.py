"""The variables of the dispatch tables' templates."""

from __future__ import annotations

import json
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ..declare import names
from ..declare.axis import Axis, Enum, camel
from ..declare.family import Family, Implementation, Kernel, Source
from ..declare.rules import Undeclared
from ..errors import notice
from ..plan.planning import Plan
from ..select.options import options_for
from .symbolic import MOST_INT, Number
from .tracing import UNDECIDED, Branch, Tracer

# It has a space, so that a shell would quote it as it must the selector that takes its place.
_MISSING = "<the missing point>"
_TABLE_MEMBERS = ("Point", "Kernel", "Launcher", "Feature", "Implementation", "Kernels")


def header_sources(plan: Plan) -> dict[str, Source]:
    """They do not depend on the selection."""
    library, variables = plan.library, _variables(plan)
    return {
        **{name: each for f in library.families for name, each in f.headers().items()},
        f"{library.name}_enums.h": Source("enums.h.j2", variables),
        f"{library.name}_tables.h": Source("tables.h.j2", variables),
    }


def table_source(plan: Plan, manifest: Mapping[str, Any]) -> Source:
    text = json.dumps(manifest, separators=(",", ":"))
    variables = {**_variables(plan), "manifest": text, "remedies": _remedies(plan, manifest)}
    return Source("tables.cpp.j2", variables)


def _variables(plan: Plan) -> dict[str, object]:
    library = plan.library
    shared = dict.fromkeys(a.enum for f in library.families for a in f.axes if a.enum)
    return {
        "library": library,
        "enums": [Enum("Implementation", tuple(library.implementation_names)), *shared],
        "tables": [
            Table(
                family, [k for k in plan.all_kernels if k.family is family], library.implementations
            )
            for family in library.families
        ],
    }


def _remedies(plan: Plan, manifest: Mapping[str, Any]) -> list[tuple[str, str | None]]:
    """For each implementation, how a miss ends: the text before its selector, and after it."""
    library, remedies = plan.library, []
    for each in library.implementations:
        arch = None if each.name in plan.targets else library.arch_for(each)
        options = options_for(manifest, _MISSING, each.backend, arch and str(arch))
        if library.rebuild:
            text = f"run:\n  {library.rebuild(options)}"
        else:
            prefix = library.name.upper()
            variables = (f"{prefix}_{k.upper()}={shlex.quote(v)}" for k, v in options.items())
            text = f"build again with:\n  {' '.join(variables)}"
        before, _, after = text.partition(_MISSING)
        remedies.append((before, after if _MISSING in text else None))
    return remedies


@dataclass(frozen=True)
class Function:
    """A rule or a fold in C++."""

    name: str
    lines: Sequence[str]  # of its body
    condition: str  # on `implementation`, under which it holds
    because: str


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
        return f"{name}Value" if name in _TABLE_MEMBERS or name == axis.name else name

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
            bodies = {
                backend: tuple(_statements(self._tracer.test(rule.applies, backend, unfolded)))
                for backend in dict.fromkeys(each.backend for each in holders)
            }
            for body in dict.fromkeys(bodies.values()):
                if body != tuple(_statements(False)):
                    on = self._condition([i.name for i in holders if bodies[i.backend] == body])
                    functions.append(Function(f"rule_{len(functions)}", body, on, rule.because))
        return functions

    @cached_property
    def folds(self) -> list[Function]:
        functions = []
        for at, fold in enumerate(self.family.steps):
            body = list(_statements(self._tracer.changes(fold.into)))
            if self._tracer.guessed:
                notice(f"C++ applies fold {fold.name} to selected sizes alone: see RoundUp")
            functions.append(Function(f"fold_{at}", body, self._condition(fold.on), fold.because))
        return functions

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
