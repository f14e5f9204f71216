"""Rewrites support.md from the declarations: python -m docs.support_table"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from codegen import Family
from codegen.declare.grouping import group
from codegen.families import LIBRARY
from codegen.families.records import RecordedFamily

PAGE = Path(__file__).with_name("support.md")

_HEAD = """\
# What can be built

<!-- Written by `python -m docs.support_table`. Edit the declarations in codegen/families. -->

Each table has the valid points among those that `*` stands for. Its rules tell what becomes of
other values, and [Selecting kernels](selecting.md) how to ask for them.
"""


def page() -> str:
    return "\n".join([_HEAD, *(line for family in LIBRARY.families for line in _section(family))])


def _section(family: Family[Any]) -> Iterator[str]:
    yield f"## {family.name.capitalize()}\n"
    if family.always:
        yield "In every build.\n"
    by_backends: dict[str, list[Any]] = {}
    for point in family.points():
        if backends := [name for name in LIBRARY.backends if not family.refusal(point, name)]:
            by_backends.setdefault(", ".join(backends), []).append(point)
    rows = [
        [*(values.replace(",", ", ") for values in row), backends]
        for backends, points in by_backends.items()
        for row in group(family.ordered(points), family.axes)
    ]
    yield _table([*(f"`{axis.name}`" for axis in family.axes), "Backends"], rows)
    of_kernels = family.kernel_limits if isinstance(family, RecordedFamily) else ()
    rules = (*family.unsupported, *family.not_selected, *family.folds, *family.limits, *of_kernels)
    if rules:
        yield _table(["Rule", "Kind", ""], [[f"`{r.name}`", r.kind, r.reason] for r in rules])


def _table(head: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in (head, ["---"] * len(head), *rows))


if __name__ == "__main__":
    PAGE.write_text(page())
