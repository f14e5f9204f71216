"""Writes a build's sources for any build system."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import count
from os import PathLike, fspath
from pathlib import Path

from ..declare.library import Library
from ..declare.loading import declared
from ..errors import unknown
from ..plan.planning import Plan, Unit, make_plan
from ..select.options import Host, options_of, resolve

# By folder and library, the sources that this process was given, which no later call may touch.
_IN_USE: dict[tuple[Path, str], set[str]] = defaultdict(set)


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

    library, files = plan.library.name, writer.render(plan)
    owners, in_use = writer.libraries_in(out), _IN_USE[out.resolve(), library]

    def is_free(name: str, text: str) -> bool:
        if owners.get(name, library) != library:
            return False
        return not (
            name in owners and name in in_use and (out / name).read_bytes() != text.encode()
        )

    tables = f"{library}_tables.cpp"
    names = {
        name: next(each for each in _names_like(name) if is_free(each, files[name]))
        for name in (*(unit.file for unit in plan.units), tables)
    }
    writer.write({names.get(name, name): text for name, text in files.items()}, out, in_use)
    in_use.update(names.values())
    units = (source_of(plan, unit, out / names[unit.file]) for unit in plan.units)
    return [*units, SourceFile(out / names[tables], [], plan=plan)]


def _names_like(name: str) -> Iterator[str]:
    """No kernel's name has a hyphen, so the numbered ones are no other unit's."""
    path = Path(name)
    yield name
    yield from (f"{path.stem}-{number}{path.suffix}" for number in count(2))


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
