"""Compiles units into the cache, several at once."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from kernelcut._add import cache, sources, trust
from kernelcut._add.loading import ENTRY_SYMBOL
from kernelcut._add.recipes import Command, Recipe
from kernelcut.codegen import UserError
from kernelcut.codegen.compile import toolchain

# It explains a compiler that was killed.
_WRAPPER = Path(toolchain.__file__).with_name("cmake") / "compile.sh"
_MOST_MESSAGE_CHARACTERS = 4000


@dataclass(frozen=True)
class Unit:
    name: str
    backend: str
    source: Path  # in the scratch folder
    flags: Sequence[str]
    recipe: Recipe

    @property
    def key(self) -> str:
        """The headers are left out, as the cache's folder is named for them."""
        commands = [self.recipe.compile_unit, *self.recipe.link([], ""), self.flags]
        words = (word for command in commands for word in command)
        return sources.digest(self.source.read_bytes(), *self.recipe.identity, *words)


def compile_units(
    units: Sequence[Unit], scratch: Path, jobs: int, done: Callable[[Unit, Path], None]
) -> None:
    """Calls ``done`` with each library, so that a failure loses no finished kernel."""
    (scratch / "csrc").symlink_to(sources.CSRC)
    threads = max(1, jobs // len(units))
    pool = ThreadPoolExecutor(jobs)
    try:
        # The pool starts jobs in order, so a job may wait for any that was submitted before it.
        first = [pool.submit(_compile_unit, unit, scratch, threads) for unit in units[:jobs]]
        shared = {
            backend: [
                pool.submit(_shared_object, source, recipe, scratch)
                for source in sorted((sources.CSRC / backend).rglob("*.cpp"))
            ]
            for backend, recipe in {unit.backend: unit.recipe for unit in units}.items()
        }
        libraries = []
        for at, unit in enumerate(units):
            own = first[at] if at < jobs else pool.submit(_compile_unit, unit, scratch, threads)
            libraries.append(pool.submit(_link, unit, [own, *shared[unit.backend]], scratch))
        for unit, library in zip(units, libraries, strict=True):
            done(unit, library.result())
    finally:
        pool.shutdown(cancel_futures=True)


def _compile_unit(unit: Unit, scratch: Path, threads: int) -> str:
    exporter = unit.source.with_stem(f"{unit.name}_export")
    exporter.write_text(
        f'#include "{unit.source.name}"\n\n'
        f'extern "C" __attribute__((visibility("default"))) void* {ENTRY_SYMBOL}() {{\n'
        f"  return reinterpret_cast<void*>(kernelcut::{unit.name});\n}}\n"
    )
    output = f"{unit.name}.o"
    _run(
        [
            *unit.recipe.compile_unit,
            *unit.flags,
            *unit.recipe.threaded(threads),
            "-c",
            exporter.name,
            "-o",
            output,
        ],
        scratch,
        unit.name,
    )
    return output


def _shared_object(source: Path, recipe: Recipe, scratch: Path) -> str:
    """Compiled for the first kernel of its backend, and kept for the later ones."""
    within = str(source.relative_to(sources.CSRC.parent))
    stem = f"{source.stem}.{sources.digest(within, *recipe.identity, *recipe.compile_shared)}"
    for kept in cache.folder().glob(f"{stem}.*.o"):
        trust.require_own(kept)
        if kept.name == f"{stem}.{sources.digest(kept.read_bytes())}.o":
            return f"../{kept.name}"
    output = scratch / f"{stem}.o"
    _run([*recipe.compile_shared, "-c", within, "-o", output.name], scratch, within)
    name = f"{stem}.{sources.digest(output.read_bytes())}.o"
    cache.require_same_sources()
    cache.keep(output, name)
    return f"../{name}"


def _link(unit: Unit, objects: Sequence[Future[str]], scratch: Path) -> Path:
    library = f"{unit.name}.so"
    for command in unit.recipe.link([each.result() for each in objects], library):
        _run(command, scratch, unit.name)
    return scratch / library


def _run(command: Command, scratch: Path, subject: str) -> None:
    finished = subprocess.run(
        ["/bin/sh", _WRAPPER, *command],
        cwd=scratch,
        env={**os.environ, "TMPDIR": "."},  # so that a killed compiler's files are swept too
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        check=False,
    )
    if finished.returncode:
        messages = finished.stdout.strip()[-_MOST_MESSAGE_CHARACTERS:]
        raise UserError(f"{command[0]} could not build {subject} in {cache.root()}:\n{messages}")
