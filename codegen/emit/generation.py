"""Writes a build's sources for any build system."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from os import PathLike, fspath
from pathlib import Path

from ..declare.library import Library
from ..declare.loading import declared
from ..errors import unknown
from ..plan.planning import Plan, Unit, make_plan
from ..select.options import Host, options_of, resolve


@dataclass(frozen=True)
class SourceFile:
    """A file to compile. Its own folder, and that of the library's headers, must be included."""

    path: Path
    flags: list[str]
    backend: str | None = None  # None for the dispatch tables, which are plain C++
    implementation: str | None = None
    kernels: tuple[str, ...] = ()
    compiler: str | None = None  # None for the C++ compiler, and for one that was not found
    plan: Plan | None = field(default=None, repr=False, compare=False)
    unit: Unit | None = field(default=None, repr=False, compare=False)

    def __fspath__(self) -> str:
        return str(self.path)


def generate(
    library: Library | str | PathLike[str], out: str | PathLike[str], **options: object
) -> list[SourceFile]:
    """Writes the sources of a library, or of the file that declares it, and returns them.

    An option that is left out comes from its environment variable, and then from the config file.
    """
    if not isinstance(library, Library):
        with declared(library) as loaded:
            return generate(loaded, out, **options)
    known = [option.name for option in options_of(library)]
    for name in options.keys() - known:
        raise unknown("option", name, known)
    flags = {name: _as_text(name, value) for name, value in options.items()}
    plan = make_plan(library, resolve(flags, library, Host(needs_compilers=False)))
    return write_plan(plan, Path(out))


def _as_text(name: str, value: object) -> str:
    if isinstance(value, PathLike):
        return str(fspath(value))
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, Iterable) and not isinstance(value, str) and not hasattr(value, "major"):
        return (";" if name == "select" else ",").join(_as_text(name, item) for item in value)
    return "" if value is None else str(value)


def write_plan(plan: Plan, out: Path) -> list[SourceFile]:
    from . import writer  # planning alone has no need of jinja2

    # Another library in this folder may have a unit of the same name.
    own, owners = plan.library.name, writer.libraries_in(out)
    renamed = {u.file: f"{own}_{u.file}" for u in plan.units if owners.get(u.file, own) != own}
    writer.write({renamed.get(name, name): t for name, t in writer.render(plan).items()}, out)
    units = (source_of(plan, u, out / renamed.get(u.file, u.file)) for u in plan.units)
    return [*units, SourceFile(out / f"{own}_tables.cpp", [], plan=plan)]


def source_of(plan: Plan, unit: Unit, path: Path) -> SourceFile:
    backend = unit.kernels[0].backend
    compiler = plan.options.compilers.get(backend.name)
    return SourceFile(
        path,
        [*backend.flags, *unit.flags],
        backend.name,
        unit.implementation.name,
        tuple(kernel.name for kernel in unit.kernels),
        compiler.path if compiler else None,
        plan,
        unit,
    )
