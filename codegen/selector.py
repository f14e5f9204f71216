"""The selector language: text to terms, and points back to text."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from .axis import Axis, Context, Settings
from .errors import UserError, unknown

# Combinations of values, valid or not, that the terms of one selection may spell out.
MAX_COMBINATIONS = 250_000

_NO_AXIS = object()


@dataclass(frozen=True)
class Term:
    """``axis=values`` clauses. Wildcards are kept apart from the values that were spelled out."""

    origin: str  # what messages call it
    named: Mapping[str, tuple[Hashable, ...]]
    wildcards: frozenset[str] = frozenset()
    excludes: bool = False
    optional: bool = False  # yielding no kernel is then a notice, and no error
    # What was typed, since families may read one word differently.
    words: Mapping[str, Sequence[str]] = field(default_factory=dict)

    def narrowed(self, axes: Mapping[str, Axis]) -> Term:
        """For one family: less the values that its axes lack. Raises if an axis has none left."""
        named = dict(self.named)
        for name in (name for name in self.named if name in axes):
            values, problems = [], []
            for word in self.words.get(name, ()):
                try:
                    values.append(axes[name].parse(word))
                except UserError as error:
                    problems.append(error)
            if problems and not values and name not in self.wildcards:
                raise problems[0]
            named[name] = tuple(values) if name in self.words else self.named[name]
        if "op" in named and "op" in axes:
            named["op"] = tuple(op for op in named["op"] if op in axes["op"].wildcard)
        return replace(self, named=named)

    def gives(self, axis: str) -> bool:
        return axis in self.named or axis in self.wildcards

    def matches(self, point: object) -> bool:
        return all(
            axis in self.wildcards or getattr(point, axis, _NO_AXIS) in values
            for axis, values in self.named.items()
        )


def parse(text: str, axes: Sequence[Axis], where: str = "") -> list[Term]:
    terms = []
    for part in filter(None, (" ".join(part.split()) for part in text.split(";"))):
        origin = f"{where}selector term {_shortened(part)!r}"
        try:
            terms.append(_parse_term(part, origin, {axis.name.lower(): axis for axis in axes}))
        except UserError as error:
            raise UserError(f"{origin}: {error}") from None
    return terms


def _shortened(text: str, most: int = 160) -> str:
    return text if len(text) <= most else f"{text[:most]}..."


def _parse_term(text: str, origin: str, axes: Mapping[str, Axis]) -> Term:
    tight = re.sub(r" ?([=,/]) ?", r"\1", text.removeprefix("!").lower())
    # A tuple may also be typed as Python prints it.
    clauses = re.sub(r"\(([^()=]*)\)", lambda m: m[1].strip(" ,").replace(",", "/"), tight).split()
    if not clauses:
        raise UserError("an exclusion needs at least one axis=values clause")
    named: dict[str, tuple[Hashable, ...]] = {}
    typed, wildcards = {}, set()
    for clause in clauses:
        name, _, listed = clause.partition("=")
        name, words = name.replace("-", "_"), listed.split(",")
        if "=" in listed or not all(words):
            raise UserError(
                f"expected axis=value,value with a space before the next axis, got {clause!r}"
            )
        if name not in axes:
            raise unknown("axis", name, axes)
        axis = axes[name]
        if axis.name in named:
            raise UserError(f"{name} is given twice: join values with ',' and terms with ';'")
        typed[axis.name] = [word for word in words if word != "*"]
        named[axis.name] = tuple(map(axis.parse, typed[axis.name]))
        if "*" in words:
            wildcards.add(axis.name)
    return Term(origin, named, frozenset(wildcards), excludes=text.startswith("!"), words=typed)


def expand(
    term: Term, axes: Sequence[Axis], settings: Settings, room: int = MAX_COMBINATIONS
) -> list[dict[str, Hashable]]:
    rows: list[dict[str, Hashable]] = [{}]
    for axis in axes:
        if term.gives(axis.name):  # then its values are the same in every row
            values = [tuple(axis.values(Context({}, term, settings)))] * len(rows)
        else:
            values = [tuple(axis.values(Context(row, term, settings))) for row in rows]
        if sum(map(len, values)) > room:
            raise UserError(
                f"{term.origin} takes the selection past its limit of {MAX_COMBINATIONS:,} "
                "combinations of values"
            )
        rows = [
            {**row, axis.name: value}
            for row, own in zip(rows, values, strict=True)
            for value in own
        ]
    return rows


def group(points: Iterable[object], axes: Sequence[Axis]) -> list[list[str]]:
    """Cover exactly these points with a few products, each given as the values of every axis."""
    rows = [tuple(axis.format(getattr(point, axis.name)) for axis in axes) for point in points]
    return merge_rows(rows, len(axes))


def merge_rows(rows: Sequence[tuple[str, ...]], columns: int) -> list[list[str]]:
    """Rows that differ in just one of the first columns become one, with commas there."""
    for at in reversed(range(columns)):
        merged: dict[tuple[str, ...], list[str]] = {}
        for row in rows:
            merged.setdefault(row[:at] + row[at + 1 :], []).append(row[at])
        rows = [(*rest[:at], ",".join(values), *rest[at:]) for rest, values in merged.items()]
    return [list(row) for row in rows]
