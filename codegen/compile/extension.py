"""Builds generated sources into a setuptools extension, each with its own flags."""

from __future__ import annotations

import os
import shlex
import subprocess
import sysconfig
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..emit.generation import SourceFile
from ..errors import UserError
from .backends import BACKENDS
from .jobs import job_count

_PEAK_MEMORY_MB = 2000  # of a unit that is written with template libraries such as CUTLASS


def build_ext_with(sources: Sequence[SourceFile], base: type, extension: str | None = None) -> type:
    """A subclass of setuptools' ``build_ext`` or torch's ``BuildExtension`` that links the sources.

    Neither of those can give one source its own flags. The sources get the include folders, macros
    and ``extra_compile_args`` of the extension, which is the first unless it is named.
    """

    class BuildWithKernels(base):  # type: ignore[misc]
        def build_extension(self, ext: Any) -> None:
            if ext.name == (extension or self.extensions[0].name):
                _add_objects(ext, sources, Path(self.build_temp) / "kernels")
            super().build_extension(ext)

    return BuildWithKernels


def _add_objects(ext: Any, sources: Sequence[SourceFile], folder: Path) -> None:
    from concurrent.futures import ThreadPoolExecutor  # a slow import, of no use at run time

    folder.mkdir(parents=True, exist_ok=True)
    # torch compiles the extension's own sources in another folder.
    ext.include_dirs = list(map(os.path.abspath, (*ext.include_dirs, sources[0].path.parent)))
    objects = {source.path: str(folder / f"{source.path.stem}.o") for source in sources}
    commands = [_command(ext, source) for source in sources]
    with ThreadPoolExecutor(job_count(_PEAK_MEMORY_MB)) as pool:
        list(pool.map(_compile, commands, map(Path, objects.values())))
    ext.extra_objects = [*ext.extra_objects, *objects.values()]
    ext.depends = [*ext.depends, *objects.values()]  # or a kept build folder is not linked again

    for name, compiler in {source.backend: source.compiler for source in sources}.items():
        backend = BACKENDS.get(name or "")
        if backend and backend.link and compiler:
            own = [objects[source.path] for source in sources if source.backend == name]
            ext.extra_link_args = [*ext.extra_link_args, *backend.link(compiler, own, folder)]


def _compile(command: Sequence[str], output: Path) -> None:
    """Does nothing if the command and every file that it read are as they were last time."""
    listing, stamp = output.with_suffix(".d"), output.with_suffix(".stamp")

    def state() -> str:
        inputs = shlex.split(listing.read_text().replace("\\\n", " ").partition(": ")[2])
        return repr([*command, *(os.stat(name).st_mtime_ns for name in (*inputs, str(output)))])

    with suppress(OSError, ValueError):
        if stamp.read_text() == state():
            return
    print(shlex.join(command), flush=True)
    if subprocess.run([*command, "-MD", "-MF", listing, "-o", output], check=False).returncode:
        raise SystemExit(f"error: {command[-1]} did not compile")
    with suppress(OSError, ValueError):
        stamp.write_text(state())


def _command(ext: Any, source: SourceFile) -> list[str]:
    backend = BACKENDS.get(source.backend or "")
    if backend and backend.find and not source.compiler:
        raise UserError(f"{source.path.name} cannot be compiled: {backend.missing}")
    extra = ext.extra_compile_args
    if source.compiler:
        compiler = [source.compiler]
        # torch keys its flags by compiler, or for some by backend.
        keys = (Path(source.compiler).name, source.backend)
        extra = (
            next((extra[k] for k in keys if k in extra), []) if isinstance(extra, Mapping) else []
        )
    else:
        named = os.environ.get("CXX") or sysconfig.get_config_var("CXX") or "c++"
        compiler = [*shlex.split(named), "-fPIC", "-x", "c++"]
        extra = extra.get("cxx", []) if isinstance(extra, Mapping) else extra
    standard = [] if any(f.startswith("-std=") for f in (*extra, *source.flags)) else ["-std=c++17"]
    return [
        *compiler,
        *standard,
        "-O3",
        *(f"-I{folder}" for folder in ext.include_dirs),
        *(
            f"-D{name}" if value is None else f"-D{name}={value}"
            for name, value in ext.define_macros
        ),
        *extra,
        *source.flags,
        "-c",
        str(source.path),
    ]
