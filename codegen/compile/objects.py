"""Compiles generated sources without CMake, each with its own flags."""

from __future__ import annotations

import os
import shlex
import subprocess
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from ..declare.backend import Backend
from ..emit.generation import SourceFile
from ..errors import UserError
from ..plan.planning import Plan
from .backends import cpu
from .recipes import SETUPTOOLS_VARIABLES, Recipe, link_command
from .schedule import Schedule


@dataclass(frozen=True)
class Objects:
    files: list[str]
    link_flags: list[str]  # what the linker needs beside them


def build_library(
    sources: Sequence[SourceFile],
    output: Path,
    include_dirs: Sequence[str | PathLike[str]] = (),
    flags: Sequence[str] = (),
    optional: Sequence[SourceFile] = (),
) -> None:
    """Links a shared library, whose objects are kept in a folder beside it."""
    folders = dict.fromkeys((*include_dirs, *(source.path.parent for source in sources)))
    flags = [*(f"-I{os.path.abspath(folder)}" for folder in folders), *flags]
    kept = output.with_suffix(".objects")
    objects = compile_objects(sources, lambda _: flags, kept, optional=optional)
    command = link_command([*objects.files, *objects.link_flags], str(output))
    if subprocess.run(command, check=False).returncode:
        raise UserError(f"{output} did not link")


def compile_objects(
    sources: Sequence[SourceFile],
    flags_of: Callable[[Backend], Sequence[str]],
    folder: Path,
    announce: Callable[[str], None] = lambda _: None,
    optional: Sequence[SourceFile] = (),  # left out if they do not compile
) -> Objects:
    """Compiles what has changed since the last time, the longest first."""
    from concurrent.futures import ThreadPoolExecutor  # a slow import, of no use at run time

    folder.mkdir(parents=True, exist_ok=True)
    plan, generated = plan_of(sources)
    compilers = {_backend_of(each): (each.plan or plan).options.compilers for each in sources}
    recipes = {
        backend: Recipe.of(backend, found.get(backend.name), SETUPTOOLS_VARIABLES)
        for backend, found in compilers.items()
    }
    units = {each.path.name: each.unit for each in sources if each.unit and each.plan is plan}
    schedule = Schedule(plan, units, generated)
    schedule.write()
    objects = {source.path: folder / f"{source.path.stem}.o" for source in sources}

    def build(source: SourceFile) -> None:
        backend, output = _backend_of(source), objects[source.path]
        command = [*recipes[backend].compile(flags_of(backend)), *source.flags]
        try:
            _compile(schedule.launcher, [*command, "-c", str(source.path)], output, announce)
        except UserError:
            if source not in optional:
                raise
            del objects[source.path]

    def seconds(source: SourceFile) -> float:
        return (source.plan or plan).estimate_of(source.unit).cost.cpu_seconds if source.unit else 0

    pool = ThreadPoolExecutor(schedule.jobs)
    try:
        list(pool.map(build, sorted(reversed(sources), key=seconds, reverse=True)))
    finally:
        pool.shutdown(cancel_futures=True)

    sources = [source for source in sources if source.path in objects]
    link_flags = []
    for backend, recipe in recipes.items():
        own = [str(objects[each.path]) for each in sources if _backend_of(each) == backend]
        link_flags += recipe.link_flags(own, folder)
    return Objects(list(map(str, objects.values())), link_flags)


def plan_of(sources: Sequence[SourceFile]) -> tuple[Plan, Path]:
    """That of the first generated source, and the folder that it was written to."""
    for source in sources:
        if source.plan:
            return source.plan, source.path.parent
    raise UserError("the sources must be those that generate() returned")


def _backend_of(source: SourceFile) -> Backend:
    return source.unit.kernels[0].backend if source.unit else cpu.BACKEND


def _compile(
    launcher: Sequence[str], command: Sequence[str], output: Path, announce: Callable[[str], None]
) -> None:
    """Does nothing if the command and every file that it read are as they were last time."""
    listing, stamp = output.with_suffix(".d"), output.with_suffix(".stamp")

    def state() -> str:
        inputs = shlex.split(listing.read_text().replace("\\\n", " ").partition(": ")[2])
        return repr([*command, *(os.stat(name).st_mtime_ns for name in (*inputs, str(output)))])

    with suppress(OSError, ValueError):
        if stamp.read_text() == state():
            return
    announce(shlex.join(command))
    outputs = ["-MD", "-MF", str(listing), "-o", str(output)]
    if subprocess.run([*launcher, *command, *outputs], check=False).returncode:
        raise UserError(f"{command[-1]} did not compile")
    with suppress(OSError, ValueError):
        stamp.write_text(state())
