"""Renders a plan's sources, and brings a folder up to date with them."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterable, Mapping
from functools import cache
from pathlib import Path

import jinja2

from ..declare import names
from ..declare.axis import camel
from ..declare.family import Source
from ..declare.library import Library
from ..errors import UserError
from ..plan.planning import Plan, Unit
from ..plan.report import contents
from ..select import winners
from .tables import header_sources, table_source

_TEMPLATES = Path(__file__).parent / "templates"
_MARK = re.compile(r"(//|#) Generated for (?P<library>\w+) from ")


def render(plan: Plan, cxx_version: str = "") -> dict[str, str]:
    """The text of every generated C++ file, by name."""
    found = {name: f"{c.vendor} {c.version}" for name, c in plan.options.compilers.items()}
    manifest = {**contents(plan), "compilers": {"c++": cxx_version, **found}}
    tables = text_of(plan.library, table_source(plan, manifest))
    files = {**render_headers(plan), f"{plan.library.name}_tables.cpp": tables}
    for unit in plan.units:
        if unit.file in files:
            raise UserError(f"two generated files would be called {unit.file}")
        files[unit.file] = render_unit(plan, unit)
    return files


def render_headers(plan: Plan) -> dict[str, str]:
    return {name: text_of(plan.library, source) for name, source in header_sources(plan).items()}


def render_unit(plan: Plan, unit: Unit) -> str:
    source = unit.kernels[0].family.shared_unit(unit.name, unit.kernels)
    text = text_of(plan.library, source)
    missing = [kernel.name for kernel in unit.kernels if kernel.name not in text]
    if missing and (unit.name in text or len(missing) < len(unit.kernels)):
        raise UserError(
            f"{source.template} does not define {missing[0]}: where kernels share a unit, it must "
            "define the launcher of each of `kernels`"
        )
    return text


def render_cmake(plan: Plan, inputs: Iterable[Path], **variables: object) -> str:
    """What the CMake function compiles. It plans again when an input changes."""
    library = plan.library
    templates = (library.templates / getattr(f, "template", "") for f in library.families)
    inputs = {*inputs, *library.templates.glob("*.j2"), *filter(Path.is_file, templates)}
    inputs |= {plan.options.file.path} if plan.options.file else set()
    groups: dict[tuple[str, tuple[str, ...]], list[str]] = {}
    for unit in plan.units:
        groups.setdefault((unit.implementation.backend, unit.flags), []).append(unit.file)
    context = {
        "plan": plan,
        "backends": list(map(library.backend, plan.options.backends)),
        "groups": groups,
        "winners": winners.path_of(library, plan.options),
        **variables,
        "inputs": sorted(path.absolute() for path in inputs),
    }
    return text_of(library, Source("sources.cmake.j2", context), comment="#")


def text_of(library: Library, source: Source, comment: str = "//") -> str:
    try:
        body = _environment(library.templates).get_template(source.template).render(source.context)
    except jinja2.TemplateError as error:
        raise UserError(f"{source.template}: {type(error).__name__}: {error}") from None
    return f"{comment} Generated for {library.name} from {source.template}: do not edit.\n{body}"


@cache
def _environment(templates: Path) -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader([_TEMPLATES, templates]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        finalize=lambda value: names.literal(value) if isinstance(value, bool | tuple) else value,
    )
    environment.filters |= {
        "c_string": _c_string,
        "cmake_string": _cmake_string,
        "cmake_argument": lambda t: t if re.fullmatch(r"[-\w=,.]+", t) else _cmake_string(t),
        "camel": camel,
        "comment": lambda text: " ".join(text.replace("\\", "").split()),
    }
    return environment


def write(files: Mapping[str, str], folder: Path, kept: Collection[str] = ()) -> None:
    """Brings one library's files up to date, and leaves the ``kept`` ones and any other's.

    Unchanged files keep their times, so that they are not compiled again.
    """
    folder.mkdir(parents=True, exist_ok=True)
    own = {mark["library"] for mark in map(_MARK.match, files.values()) if mark}
    owners = libraries_in(folder)
    for name in files:
        if name in owners and owners[name] not in own:
            raise UserError(f"{folder / name} belongs to {owners[name]}: name another folder")
    for name, text in files.items():
        path, data = folder / name, text.encode()
        if not path.exists() or path.read_bytes() != data:
            path.write_bytes(data)
    for name, library in owners.items():
        if library in own and name not in files and name not in kept:
            (folder / name).unlink()


def libraries_in(folder: Path) -> dict[str, str]:
    """The library that each generated file of a folder was written for, by the file's name."""
    owners = {}
    for path in filter(Path.is_file, folder.glob("*")):
        with path.open(encoding="latin-1") as file:
            if mark := _MARK.match(file.readline(200)):
                owners[path.name] = mark["library"]
    return owners


def _c_string(text: str, width: int = 80) -> str:
    """Text as adjacent C++ literals. JSON escapes quotes and backslashes as C++ does."""
    pieces = (text[at : at + width] for at in range(0, len(text) or 1, width))
    return "\n".join(json.dumps(piece, ensure_ascii=False).replace("?", r"\?") for piece in pieces)


def _cmake_string(text: object) -> str:
    return '"' + re.sub(r'[\\"$]', r"\\\g<0>", str(text)) + '"'
