"""The selector language: text to terms, and terms to rows of values."""

from __future__ import annotations

import re
from collections.abc import Hashable, Mapping, Sequence

from ..declare.axis import Axis, Context, Settings
from ..declare.term import Term
from ..errors import UserError, unknown

# Combinations of values, valid or not, that the terms of one selection may spell out.
MAX_COMBINATIONS = 250_000
_MAX_VALUES = 1000  # in one clause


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
        if len(words) > _MAX_VALUES:
            raise UserError(f"{name:.80} has more than the limit of {_MAX_VALUES:,} values")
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
