"""The manifest and the inventory of an install together with its added kernels."""

from __future__ import annotations

import json
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..declare.archs import AnyArch
from ..declare.library import Library
from ..errors import KernelNotBuiltError
from .cache import Record
from .inventory import Built, Inventory
from .rebuild import Installation


def fallback_variable(library: Library) -> str:
    return f"{library.name}_fallback".upper()


def merged_manifest(library: Library, built: str, records: Iterable[Record]) -> dict[str, Any]:
    """An added kernel takes the place of a built one of its name, which was for other GPUs."""
    manifest: dict[str, Any] = json.loads(built)
    if not (records := list(records)):
        return manifest
    options, targets = manifest["options"], manifest["targets"]
    points = set(map(library.point_of, manifest["requested"]))
    lists: dict[str, dict[str, Any]] = {
        kind: {e["name"]: _with_target(e, targets.get(e["implementation"])) for e in manifest[kind]}
        for kind in ("kernels", "always")
    }
    for record in records:
        entry = _with_target(
            {**record.entry, "added": True, "compiler": record.compiler}, record.target
        )
        is_always = library.family_of_op(entry.get("op")).always
        lists["always" if is_always else "kernels"][record.name] = entry
        points.update(() if is_always else map(library.point_of, record.requested))
        backend = entry["backend"]
        options["backends"] = [b for b in library.backends if b in (backend, *options["backends"])]
        manifest["compilers"].setdefault(
            backend if library.backend(backend).find else "c++", record.compiler
        )
        if record.target:
            name = entry["implementation"]
            targets[name] = _either(targets.get(name, record.target), record.target)
            options["archs"] = _in_order([*options["archs"], *record.target["archs"]])
    requested = library.ordered(points)
    manifest["requested"] = json.loads(json.dumps([library.fields(point) for point in requested]))
    manifest["selector"] = library.selector(requested)
    return manifest | {kind: list(entries.values()) for kind, entries in lists.items()}


def _with_target(entry: dict[str, Any], target: Mapping[str, Any] | None) -> dict[str, Any]:
    """The kernels of one implementation may now differ in their archs, so each has its own."""
    return {"target": target, **entry} if target else entry


def _either(first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, Any]:
    oldest_ptx = next(iter(_in_order(filter(None, (first["ptx"], second["ptx"])))), None)
    return {**first, "archs": _in_order([*first["archs"], *second["archs"]]), "ptx": oldest_ptx}


def _in_order(archs: Iterable[str]) -> list[str]:
    return sorted(set(archs), key=lambda arch: (len(arch.partition(".")[0]), arch))


@dataclass(frozen=True)
class Remedy:
    """What to add to an install so that it serves a call."""

    select: str
    backend: str
    arch: str | None


@dataclass(frozen=True, kw_only=True)
class Added(Built):
    record: Record


class Contents(Inventory):
    def __init__(
        self,
        library: Library,
        built: str,
        records: Mapping[str, Record],
        program: Callable[[], Sequence[str]],
    ) -> None:
        super().__init__(library, merged_manifest(library, built, records.values()))
        self._program = program
        self.added = records
        for name, record in records.items():
            self.kernels[name] = Added(**vars(self.kernels[name]), record=record)

    def not_built(
        self, cause: str, select: str, backend: str, arch: AnyArch | None = None
    ) -> KernelNotBuiltError:
        remedy = Remedy(select or self.manifest["selector"], backend, str(arch) if arch else None)
        rebuild, library = self.rebuild_command(select, backend, arch), self.library
        has_source = library.rebuild or Installation.of(library.name).source
        from_wheel = "" if has_source else f", from a clone of {library.name}"
        error = KernelNotBuiltError(
            f"{cause}. To add it, run:\n  {self._add_command(remedy)}\n"
            f"{fallback_variable(library)}=build does that on every miss. To build it into the "
            f"extension with all that is there now{from_wheel}:\n  {rebuild}",
            remedy.select,
        )
        vars(error).update(cause=cause, remedy=remedy)
        return error

    def _add_command(self, remedy: Remedy) -> str:
        options = self.manifest["options"]
        words = [*self._program(), "add", remedy.select]
        if options["backends"] != [remedy.backend]:
            words.append(f"--backends={remedy.backend}")
        if remedy.arch and options["archs"] != [remedy.arch]:
            words.append(f"--archs={remedy.arch}")
        return shlex.join(words)
