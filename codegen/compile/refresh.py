"""Brings a library's record of costs up to date with what a build measured."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from ..declare.library import Library
from ..errors import UserError
from ..plan import cost_record
from .launcher import journal
from .schedule import FOLDER_SUFFIX


@dataclass(frozen=True)
class Refreshed:
    measured: int
    unmeasured: int  # as a compiler cache had them


def refresh_record(library: Library, build_folder: Path, path: Path) -> Refreshed:
    """What the build did not measure keeps its figures, so builds for other devices add up."""
    found = sorted(build_folder.glob(f"**/{library.name}{FOLDER_SUFFIX}/{journal.JOURNAL}"))
    if not found:
        raise UserError(f"{build_folder} holds no build of {library.name}")
    units, sources = cost_record.read_entries(path)
    units = {n: u for n, u in units.items() if u["implementation"] in library.implementation_names}
    measured, compiled = set(), set()
    for folder in (each.parent for each in sorted(found, key=lambda p: p.stat().st_mtime)):
        schedule, entries = journal.read_schedule(folder), journal.read_journal(folder)
        names = {entry["name"] for entry in entries}
        built = ("", *schedule["backends"])
        # A source that this build had no use for has left the library.
        sources = {n: s for n, s in sources.items() if n in names or s["backend"] not in built}
        for entry in entries:
            name, cost = entry["name"], entry.get("cost")
            unit = schedule["sources"].get(name, {}).get("unit")
            if entry["kind"] and not unit:  # of an earlier selection in a kept folder
                continue
            compiled.add(name)
            if cost is None:
                continue
            measured.add(name)
            if unit:
                units[name] = {**cost, **unit}
            else:
                backend = next((p for p in Path(name).parts[:-1] if p in library.backends), "")
                sources[name] = {**cost, "backend": backend}
    if not measured:
        raise UserError(
            f"the build in {build_folder} measured nothing, as a compiler cache served it: build "
            "in a new folder with CCACHE_DISABLE=1, and without sccache or distcc"
        )
    cost_record.write_entries(path, units, sources)
    return Refreshed(len(measured), len(compiled - measured))
