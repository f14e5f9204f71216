"""From points back to the few products of values that cover them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from .axis import Axis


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
