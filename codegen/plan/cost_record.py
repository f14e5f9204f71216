"""The file in which a library keeps what its builds have measured."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from ..declare.cost import Cost
from ..errors import UserError

_SCHEMA = 1

Entries = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Measured:
    """A source file. One that is written by hand has no kernels, and perhaps no backend."""

    cost: Cost
    backend: str
    implementation: str = ""
    archs: int = 1
    kernels: frozenset[str] = frozenset()


@dataclass(frozen=True)
class CostRecord:
    units: Mapping[str, Measured] = field(default_factory=dict)  # by file name
    sources: Mapping[str, Measured] = field(default_factory=dict)  # all the others

    @classmethod
    def load(cls, path: Path | None) -> CostRecord:
        parts = read_entries(path) if path else ()
        return cls(*({name: _measured(entry) for name, entry in part.items()} for part in parts))


def read_entries(path: Path) -> tuple[Entries, Entries]:
    """The units and the other sources. A record that has yet to be written has none."""
    if not path.exists():
        return {}, {}
    try:
        data = json.loads(path.read_bytes())
        if data["schema"] != _SCHEMA:
            raise ValueError(f"its schema is {data['schema']!r}, not {_SCHEMA}")
        for entry in data["units"].values():
            if not (_measured(entry).kernels and entry["implementation"]):
                raise ValueError("a unit has no kernels")
        for entry in data["sources"].values():
            _measured(entry)
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        why = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise UserError(
            f"{path} is no record of costs ({why}): restore it, or delete it and run `costs` again"
        ) from None
    return data["units"], data["sources"]


def write_entries(path: Path, units: Entries, sources: Entries) -> None:
    """A line for each file, so that a diff shows what has become dearer."""

    def lines(entries: Entries) -> str:
        rows = (f"\n  {json.dumps(name)}: {json.dumps(entries[name])}" for name in sorted(entries))
        return f"{{{','.join(rows)}\n }}"

    parts = f'"schema": {_SCHEMA},\n "sources": {lines(sources)},\n "units": {lines(units)}'
    draft = path.with_name(f"{path.name}.new")
    draft.write_text(f"{{\n {parts}\n}}\n")
    draft.replace(path)


def _measured(entry: Mapping[str, Any]) -> Measured:
    figures = [float(entry[each.name]) for each in fields(Cost)]
    if not all(0 <= figure < float("inf") for figure in figures):
        raise ValueError("a figure is negative or not finite")
    return Measured(
        Cost(*figures),
        entry["backend"],
        entry.get("implementation", ""),
        max(1, int(entry.get("archs", 1))),
        frozenset(map(str, entry.get("kernels", ()))),
    )
