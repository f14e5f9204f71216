"""Writes all that the CMake function needs to compile a plan."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..declare.backend import Backend
from ..emit import writer
from ..errors import UserError
from ..plan.planning import Plan
from .kit import Kit, places_of
from .launcher.arithmetic import EXACT, exact
from .recipes import CMAKE_VARIABLES, require_exact_host
from .schedule import Schedule


@dataclass(frozen=True)
class Project:
    """What CMake has told of the project that calls the function."""

    variables: Mapping[str, str]
    cxx_version: str
    folders: Sequence[Path]  # of its C++: SOURCE_DIR, and then HEADERS
    kit: str | None  # whether it installs them: "copied" or "in-place"

    def compiler(self, language: str) -> list[str]:
        program = self.variables.get(f"CMAKE_{language}_COMPILER")
        arguments = shlex.split(self.variables.get(f"CMAKE_{language}_COMPILER_ARG1", ""))
        return [program, *exact(arguments)] if program else []

    def flags(self, language: str, variable: str) -> list[str]:
        """Those of the user's that stay. CMake reads the variable once it enables the language."""
        text = self.variables.get(f"CMAKE_{language}_FLAGS", os.environ.get(variable, ""))
        return exact(shlex.split(text))


def write_build(plan: Plan, project: Project, out: Path, inputs: Iterable[Path]) -> int:
    """Gives the most compilers that will run at once."""
    backends = list(map(plan.library.backend, plan.options.backends))
    cxx = project.compiler("CXX")
    hosts = {backend.name: backend.host(cxx) for backend in backends if backend.host}
    if cxx:
        require_exact_host([*cxx, *project.flags("CXX", "CXXFLAGS"), EXACT, "-O3"])
        for backend in backends:
            _check(backend, plan, project)

    schedule = Schedule(plan, {unit.file: unit for unit in plan.units}, out)
    order = _longest_first(plan)
    script = writer.render_cmake(plan, inputs, schedule=schedule, hosts=hosts, longest_first=order)
    writer.write({**writer.render(plan, project.cxx_version), "sources.cmake": script}, out)
    if project.folders:
        schedule.write(project.folders[0])
    if project.kit:
        _kit(plan, project).write(out, plan.library.name)
    return schedule.jobs


def _longest_first(plan: Plan) -> list[str]:
    """The files of the units, and of the other sources that the record knows."""
    costs = {unit.file: plan.estimate_of(unit).cost for unit in plan.longest_first(plan.units)}
    costs |= {name: each.cost for name, each in plan.record.sources.items()}
    return sorted(costs, key=lambda name: -costs[name].cpu_seconds)


def _kit(plan: Plan, project: Project) -> Kit:
    library, top = plan.library, project.folders[0].resolve()
    places = places_of(library.name, project.folders, project.kit == "in-place")
    shared = {backend: (top / backend).rglob("*.cpp") for backend in library.backends}
    return Kit.of(places, shared, CMAKE_VARIABLES, writer.render_headers(plan))


def _check(backend: Backend, plan: Plan, project: Project) -> None:
    compiler = plan.options.compilers.get(backend.name)
    if compiler and backend.language == "CXX" and not backend.script:
        raise UserError(
            f"CMake would compile the {backend.name} kernels with the C++ compiler, and not with "
            f"{compiler.path}: give their Backend a `language` or a `script`"
        )
    if compiler and backend.command and backend.check:
        flags = project.flags(backend.language, backend.variable)
        backend.check(backend.command(compiler.path, flags, ()))
