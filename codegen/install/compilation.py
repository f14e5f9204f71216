"""Compiles kernels into the cache, each to a library of its own, several at once."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ..compile.kit import digest
from ..compile.recipes import Recipe, link_command
from ..compile.schedule import Schedule
from ..declare.family import Kernel
from ..emit import writer
from ..errors import UserError
from ..plan.planning import Plan, Unit
from .cache import Cache
from .sources import Sources
from .tables import ENTRY_SYMBOL

_HIDDEN = ("-fPIC", "-fvisibility=hidden", "-fvisibility-inlines-hidden")
_MOST_MESSAGE_CHARACTERS = 4000


@dataclass(frozen=True)
class Commands:
    """Those of one backend. They run in a scratch folder, and name no path of the install."""

    recipe: Recipe
    sources: Sources
    flags: Sequence[str]
    link_flags: Sequence[str]

    @property
    def links(self) -> dict[str, Path]:
        """The library's folders, by the names of their links in the scratch folder."""
        folders = enumerate(self.sources.kit.folders)
        return {f"sources{at}": self.sources.folder / folder for at, folder in folders}

    @property
    def shared(self) -> list[str]:
        """The hand-written sources that every unit of the backend links."""
        name, top = next(iter(self.links.items()))
        listed = self.sources.kit.shared.get(self.recipe.backend.name, ())
        return [f"{name}/{(self.sources.folder / each).relative_to(top)}" for each in listed]

    @cached_property
    def compile(self) -> list[str]:
        includes = (f"-I{name}" for name in (*self.links, "."))
        return [
            *self.recipe.compile([*includes, *_HIDDEN, *self.flags]),
            *self.recipe.backend.flags,
        ]

    @cached_property
    def key(self) -> str:
        """The headers are left out, as the cache's folder is named for them."""
        return digest(*self.recipe.identity, *self.compile)


@dataclass(frozen=True)
class Addition:
    unit: Unit
    text: str
    commands: Commands

    @classmethod
    def of(cls, plan: Plan, kernel: Kernel[Any], commands: Commands) -> Addition:
        text = (
            f"{writer.render_unit(plan, Unit(kernel.name, [kernel]))}\n"
            f'extern "C" __attribute__((visibility("default"))) void* {ENTRY_SYMBOL}() {{\n'
            f"  return reinterpret_cast<void*>({plan.library.name}::{kernel.name});\n}}\n"
        )
        return cls(Unit(f"{kernel.name}_export", [kernel]), text, commands)

    @property
    def kernel(self) -> Kernel[Any]:
        return self.unit.kernels[0]

    @property
    def command(self) -> list[str]:
        return [*self.commands.compile, *self.unit.flags]

    @property
    def key(self) -> str:
        linking = link_command(self.commands.link_flags, "")
        return digest(self.text, self.commands.key, *self.unit.flags, *linking)


def compile_additions(
    plan: Plan,
    additions: Sequence[Addition],
    cache: Cache,
    scratch: Path,
    done: Callable[[Addition, Path], None],
) -> None:
    """Calls ``done`` with each library, so that a failure loses no finished kernel."""
    by_name = {each.unit.name: each for each in additions}
    units = plan.longest_first([each.unit for each in additions])
    additions = [by_name[unit.name] for unit in units]
    links = additions[0].commands.links
    for name, folder in links.items():
        (scratch / name).symlink_to(folder)
    for each in additions:
        (scratch / each.unit.file).write_text(each.text, encoding="utf-8")
    schedule = Schedule(plan, {unit.file: unit for unit in units}, scratch)
    schedule.write(next(iter(links.values())))

    jobs = schedule.jobs
    build = _Build(cache, scratch, schedule.launcher, max(1, jobs // len(additions)))
    pool = ThreadPoolExecutor(jobs)
    try:
        # The pool starts jobs in order, so a job may wait for any that was submitted before it.
        first = [pool.submit(build.own_object, each) for each in additions[:jobs]]
        shared = {
            backend: [pool.submit(build.shared_object, path, commands) for path in commands.shared]
            for backend, commands in {a.kernel.backend: a.commands for a in additions}.items()
        }
        libraries = []
        for at, each in enumerate(additions):
            own = first[at] if at < jobs else pool.submit(build.own_object, each)
            libraries.append(pool.submit(build.link, each, [own, *shared[each.kernel.backend]]))
        for each, library in zip(additions, libraries, strict=True):
            done(each, library.result())
    finally:
        pool.shutdown(cancel_futures=True)


@dataclass(frozen=True)
class _Build:
    cache: Cache
    scratch: Path
    launcher: Sequence[str]
    threads: int  # for each unit

    def own_object(self, addition: Addition) -> str:
        kernel = addition.kernel
        threaded = kernel.backend.threaded(self.threads) if kernel.backend.threaded else []
        output = f"{kernel.name}.o"
        self._run(
            [*addition.command, *threaded, "-c", addition.unit.file, "-o", output], kernel.name
        )
        return output

    def shared_object(self, source: str, commands: Commands) -> str:
        """Compiled for the first kernel of its backend, and kept for the later ones."""
        stem = f"{Path(source).stem}.{digest(source, commands.key)}"
        for kept in self.cache.folder.glob(f"{stem}.*.o"):
            self.cache.trust.require_own(kept)
            if kept.name == f"{stem}.{digest(kept.read_bytes())}.o":
                return f"../{kept.name}"
        output = self.scratch / f"{stem}.o"
        self._run([*commands.compile, "-c", source, "-o", output.name], source.partition("/")[2])
        name = f"{stem}.{digest(output.read_bytes())}.o"
        self.cache.require_same_sources()
        self.cache.keep(output, name)
        return f"../{name}"

    def link(self, addition: Addition, compiled: Sequence[Future[str]]) -> Path:
        name, commands = addition.kernel.name, addition.commands
        objects = [str(self.scratch / each.result()) for each in compiled]
        (own := self.scratch / name).mkdir()
        flags = [*commands.recipe.link_flags(objects, own), *commands.link_flags]
        self._run(link_command([*objects, *flags], f"{name}.so"), name)
        return self.scratch / f"{name}.so"

    def _run(self, command: Sequence[str], subject: str) -> None:
        finished = subprocess.run(
            [*self.launcher, *command],
            cwd=self.scratch,
            env={**os.environ, "TMPDIR": "."},  # so that a killed compiler's files are swept too
            stdin=subprocess.DEVNULL,
            stdout=2,  # the progress of a long build, which must stay out of a command's JSON
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
            check=False,
        )
        if finished.returncode:
            messages = finished.stderr.strip()[-_MOST_MESSAGE_CHARACTERS:]
            where = self.cache.root
            raise UserError(f"{command[0]} could not build {subject} in {where}:\n{messages}")
