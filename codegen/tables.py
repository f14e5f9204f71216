"""The variables of the dispatch tables' templates."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from .axis import Axis, Enum, camel
from .family import Family, Kernel, Source
from .library import Library


def table_sources(
    library: Library, kernels: Sequence[Kernel[Any]], manifest: str
) -> dict[str, Source]:
    shared = dict.fromkeys(a.enum for f in library.families for a in f.axes if a.enum)
    implementations = [each.name for each in library.implementations]
    header = {
        "library": library,
        "enums": [Enum("Implementation", tuple(implementations)), *shared],
        "field": _field,
    }
    tables = [
        _table(family, [kernel for kernel in kernels if kernel.family is family], implementations)
        for family in library.families
    ]
    body = {"library": library, "tables": tables, "manifest": manifest}
    return {
        **{name: each for f in library.families for name, each in f.headers().items()},
        f"{library.name}_enums.h": Source("enums.h.j2", header),
        f"{library.name}_tables.h": Source("tables.h.j2", header),
        f"{library.name}_tables.cpp": Source("tables.cpp.j2", body),
    }


def _field(axis: Axis) -> str:
    if axis.members:
        return f"{axis.enum.name if axis.enum else camel(axis.name)} {axis.name}"
    return f"int {axis.name}" + (f"[{axis.width}]" if axis.width > 1 else "")


def _table(
    family: Family[Any], kernels: Sequence[Kernel[Any]], implementations: Sequence[str]
) -> dict[str, Iterable[object] | str]:
    keys = sorted(
        (implementations.index(kernel.implementation.name), *family.encode(point), row)
        for row, kernel in enumerate(kernels)
        if not kernel.variant
        for point in {kernel.point, *kernel.requested}
    )
    names = [kernel.name for kernel in kernels]
    return {"type": f"{camel(family.name)}Table", "names": names, "keys": keys}
