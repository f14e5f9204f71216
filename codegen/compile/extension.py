"""Builds generated sources into a setuptools extension, each with its own flags."""

from __future__ import annotations

import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ..declare.backend import Backend
from ..emit.generation import SourceFile
from ..errors import UserError
from .kit import Kit, flags_file, places_of
from .launcher.arithmetic import EXACT, EXACT_LINK
from .objects import compile_objects, plan_of
from .recipes import SETUPTOOLS_VARIABLES


def build_ext_with(
    sources: Sequence[SourceFile],
    base: type,
    extension: str | None = None,
    *,
    install_sources: str | Sequence[str] = (),
) -> type:
    """A subclass of setuptools' ``build_ext`` or torch's ``BuildExtension`` that links the sources.

    Neither of those can give one source its own flags. The sources get the include folders, macros
    and ``extra_compile_args`` of the extension, which is the first unless it is named.
    ``install_sources`` are the folders that they include from, which `add` then finds beside it.
    """
    named = [install_sources] if isinstance(install_sources, str) else install_sources
    folders = [Path(os.path.abspath(folder)) for folder in named]
    if folders:
        macro = f"-D{plan_of(sources)[0].library.name.upper()}_ADDS_KERNELS"
        sources = [s if s.unit else replace(s, flags=[*s.flags, macro]) for s in sources]

    class BuildWithKernels(base):  # type: ignore[misc]
        def run(self) -> None:
            try:
                super().run()
                if folders:
                    package = Path(self.get_ext_fullpath(self._with_kernels().name)).parent
                    _install_kit(self._with_kernels(), sources, folders, package, self.inplace)
            except UserError as error:
                raise SystemExit(f"error: {error}") from None

        def build_extension(self, ext: Any) -> None:
            if ext is self._with_kernels():
                _add_objects(ext, sources, Path(self.build_temp) / "kernels")
            super().build_extension(ext)

        def _with_kernels(self) -> Any:
            for ext in self.extensions:
                if extension in (None, ext.name):
                    return ext
            raise UserError(f"there is no extension {extension} to link the kernels into")

    return BuildWithKernels


def _install_kit(
    ext: Any, sources: Sequence[SourceFile], folders: Sequence[Path], package: Path, in_place: bool
) -> None:
    from ..emit import writer  # a built library has no need of jinja2

    plan, _ = plan_of(sources)
    library, places = plan.library, places_of(plan.library.name, folders, in_place)
    for folder, place in places.items():
        if not folder.is_dir() or package.resolve().is_relative_to(folder):
            raise UserError(f"install_sources: {folder} is no folder, or holds the build's own")
        if not in_place:
            shutil.copytree(folder, package / place, dirs_exist_ok=True)
    own, shared = [Path(source).resolve() for source in ext.sources], {}
    for name in library.backends:
        shared[name] = [path for path in own if path.is_relative_to(folders[0].resolve() / name)]
        flags = _flags_of(ext, library.backend(name))
        flags_file(package, library.name, name).write_text("\n".join(flags))
    kit = Kit.of(places, shared, SETUPTOOLS_VARIABLES, writer.render_headers(plan))
    kit.write(package, library.name)


def _add_objects(ext: Any, sources: Sequence[SourceFile], folder: Path) -> None:
    # torch compiles the extension's own sources in another folder.
    generated = dict.fromkeys(source.path.parent for source in sources)
    ext.include_dirs = list(map(os.path.abspath, (*ext.include_dirs, *generated)))
    includes = [f"-I{each}" for each in ext.include_dirs]
    objects = compile_objects(
        sources,
        lambda backend: [*includes, *_flags_of(ext, backend)],
        folder,
        partial(print, flush=True),
    )
    ext.extra_objects = [*ext.extra_objects, *objects.files]
    ext.depends = [*ext.depends, *objects.files]  # or a kept build folder is not linked again
    # These come after the user's flags and before the library's own.
    ext.extra_link_args = [*EXACT_LINK, *ext.extra_link_args, *objects.link_flags]
    extra = ext.extra_compile_args
    if isinstance(extra, Mapping):
        ext.extra_compile_args = {**extra, "cxx": [EXACT, *extra.get("cxx", ())]}
    elif not any(str(source).endswith(".cu") for source in ext.sources):  # torch gives it to nvcc
        ext.extra_compile_args = [EXACT, *extra]


def _flags_of(ext: Any, backend: Backend) -> list[str]:
    extra = ext.extra_compile_args
    if isinstance(extra, Mapping):  # torch keys its flags by compiler, or for some by backend
        keys = (
            (backend.compiler_option, backend.program, backend.name) if backend.find else ("cxx",)
        )
        extra = next((extra[key] for key in keys if key in extra), [])
    macros = (name if value is None else f"{name}={value}" for name, value in ext.define_macros)
    return [*(f"-D{macro}" for macro in macros), *(flag for flag in extra if flag != EXACT)]
