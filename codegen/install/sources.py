"""The sources that an install carries, and whether they still belong to its extension."""

from __future__ import annotations

import os
import platform
import shlex
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from types import ModuleType

from ..compile.kit import Kit, digest, digest_of_headers, flags_file, kit_file
from ..compile.launcher.arithmetic import EXACT
from ..declare.backend import Backend
from ..declare.library import Library
from ..errors import UserError

_GENERATOR = Path(__file__).resolve().parents[1]
_PYTHON = (".py", ".j2")
_CODE = (".h", ".hh", ".hpp", ".hxx", ".cuh", ".inc", ".inl", ".c", ".cc", ".cpp", ".cu", ".hip")


class Sources:
    def __init__(self, library: Library, extension: ModuleType) -> None:
        self._library = library
        self.package, *within = extension.__name__.split(".")
        if not within:
            raise UserError(
                f"kernels can be added only to an extension in a package, not {self.package}"
            )
        self.extension = Path(str(extension.__file__)).resolve()
        self.folder = self.extension.parent
        self._package_folder = self.extension.parents[len(within) - 1]
        self._loaded_extension = self._extension_identity()

    @cached_property
    def kit(self) -> Kit:
        if not kit_file(self.folder, self._library.name).exists():
            raise UserError(
                f"{self._library.name} was installed without its sources, so no kernel can be "
                "added: build it with INSTALL_SOURCES in CMake, or install_sources in setuptools"
            )
        return Kit.read(self.folder, self._library.name)

    def flags(self, backend: Backend) -> list[str]:
        """The library's own. A language that its build did not enable gets the macros of C++."""
        keys = (backend.name, backend.language, "CXX")
        paths = (flags_file(self.folder, self._library.name, key) for key in keys)
        key, path = next(pair for pair in zip(keys, paths, strict=True) if pair[1].exists())
        flags = [
            flag
            for line in filter(None, path.read_text().splitlines())
            for flag in (shlex.split(line[6:]) if line.startswith("SHELL:") else [line])
            if not flag.endswith(EXACT)
        ]
        return flags if key in keys[:2] else [f for f in flags if f.startswith(("-D", "-std="))]

    def digest(self) -> str:
        """Of all that goes into a unit: the C++, its flags, the declaration and the generator."""
        name, templates = self._library.name, self._library.templates
        trees = [self._package_folder, _GENERATOR, *(self.folder / f for f in self.kit.folders)]
        files = dict(_files(trees))
        loose = [
            *templates.glob("*.j2"),
            *templates.glob("*.py"),
            *self.folder.glob(f"{name}_*.txt"),
        ]
        loose += (templates / family.template for family in self._library.families)
        files |= {path: path.name for path in sorted(loose) if path not in files and path.is_file()}
        parts = (part for path, name in files.items() for part in (name, path.read_bytes()))
        return digest(platform.machine(), repr(self.kit), *parts)

    def require_matching_extension(self) -> None:
        """A kernel from other sources could read the extension's structs wrongly."""
        name = self._library.name
        if self._extension_identity() != self._loaded_extension:
            raise UserError(f"{name} was installed again after this process started: restart it")
        for within, built_with in self.kit.interface.items():
            header = self.folder / within
            if not header.exists() or digest(header.read_bytes()) != built_with:
                raise UserError(f"{header} has changed since {name} was built: build it again")

    def require_matching_headers(self, headers: Mapping[str, str]) -> None:
        if digest_of_headers(headers) != self.kit.generated:
            raise UserError(
                f"the declaration or the generator has changed since {self._library.name} was "
                "built: build it again"
            )

    def _extension_identity(self) -> tuple[int, int] | None:
        status = self.extension.stat() if self.extension.exists() else None
        return status and (status.st_ino, status.st_mtime_ns)


def _files(trees: list[Path]) -> Iterator[tuple[Path, str]]:
    """Each with its name within its tree, which is the same wherever the install lies."""
    for tree in trees:
        if any(other in tree.parents for other in trees):
            continue
        for folder, _, files in sorted(os.walk(tree)):
            within = os.path.relpath(folder, tree)
            for name in sorted(files):
                if name.endswith(_PYTHON + _CODE):
                    yield Path(folder, name), f"{within}/{name}"
