"""The manifest and the inventory of an install together with its added kernels."""

from __future__ import annotations

import json
import shlex
import shutil
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernelcut import _C
from kernelcut._add.cache import Record
from kernelcut.codegen import Arch, Inventory, KernelNotBuiltError, pip_command
from kernelcut.codegen.families import LIBRARY
from kernelcut.codegen.install.inventory import Built
from kernelcut.codegen.install.rebuild import Installation


def merged_manifest(records: Iterable[Record]) -> dict[str, Any]:
    """An added kernel takes the place of a built one of its name, which was for other GPUs."""
    manifest: dict[str, Any] = json.loads(_C.manifest_json())
    if not (records := list(records)):
        return manifest
    options, targets = manifest["options"], manifest["targets"]
    points = set(map(LIBRARY.point_of, manifest["requested"]))
    lists: dict[str, dict[str, Any]] = {
        kind: {e["name"]: _with_target(e, targets.get(e["implementation"])) for e in manifest[kind]}
        for kind in ("kernels", "always")
    }
    for record in records:
        entry = _with_target(
            {**record.entry, "added": True, "compiler": record.compiler}, record.target
        )
        is_always = LIBRARY.family_of_op(entry["op"]).always
        lists["always" if is_always else "kernels"][record.name] = entry
        points.update(() if is_always else map(LIBRARY.point_of, record.requested))
        backend = entry["backend"]
        options["backends"] = [b for b in LIBRARY.backends if b in (backend, *options["backends"])]
        manifest["compilers"].setdefault("c++" if backend == "cpu" else backend, record.compiler)
        if record.target:
            name = entry["implementation"]
            targets[name] = _either(targets.get(name, record.target), record.target)
            options["archs"] = _in_order([*options["archs"], *record.target["archs"]])
    requested = LIBRARY.ordered(points)
    manifest["requested"] = json.loads(json.dumps([LIBRARY.fields(point) for point in requested]))
    manifest["selector"] = LIBRARY.selector(requested)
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
    def __init__(self, records: Mapping[str, Record]) -> None:
        super().__init__(LIBRARY, merged_manifest(records.values()))
        self.added = records
        for name, record in records.items():
            self.kernels[name] = Added(**vars(self.kernels[name]), record=record)

    def not_built(
        self, cause: str, select: str, backend: str, arch: Arch | str | None = None
    ) -> KernelNotBuiltError:
        remedy = Remedy(select or self.manifest["selector"], backend, str(arch) if arch else None)
        rebuild = pip_command(self.manifest, select, backend, remedy.arch)
        from_wheel = "" if Installation.of(LIBRARY.name).source else ", from a clone of kernelcut"
        error = KernelNotBuiltError(
            f"{cause}. To add it, run:\n  {self._add_command(remedy)}\n"
            "KERNELCUT_FALLBACK=build does that on every miss. To build it into the extension with "
            f"all that is there now{from_wheel}:\n  {rebuild}",
            remedy.select,
        )
        vars(error).update(cause=cause, remedy=remedy)
        return error

    def _add_command(self, remedy: Remedy) -> str:
        options = self.manifest["options"]
        words = [*_program(), "add", remedy.select]
        if options["backends"] != [remedy.backend]:
            words.append(f"--backends={remedy.backend}")
        if remedy.arch and options["archs"] != [remedy.arch]:
            words.append(f"--archs={remedy.arch}")
        return shlex.join(words)


def _program() -> list[str]:
    """The command's name alone, if that runs this very install."""
    script = shutil.which("kernelcut")
    is_own = script and Path(script).parent == Path(sys.executable).parent
    return ["kernelcut"] if is_own else [sys.executable, "-m", "kernelcut"]
