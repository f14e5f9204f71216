"""The sources that an install carries, and whether they still belong to its extension."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

from kernelcut import _C
from kernelcut.codegen import UserError
from kernelcut.codegen.families import LIBRARY

# The package, or the checkout of an editable install.
_ROOT = LIBRARY.templates.parent
CSRC = _ROOT / "csrc"

_FOLDERS = ("csrc", "templates", "codegen")
_SUFFIXES = (".h", ".cuh", ".cpp", ".j2", ".py")
_EXTENSION = Path(_C.__file__)


def digest(*parts: str | bytes) -> str:
    summed = hashlib.sha256()
    for part in parts:
        data = os.fsencode(part)
        summed.update(len(data).to_bytes(8, "little") + data)
    return summed.hexdigest()[:32]


def sources_digest() -> str:
    """Of all that goes into a unit: the C++, the templates and the generator."""
    return digest(*(part for name in _names() for part in (name, (_ROOT / name).read_bytes())))


def _names() -> Iterator[str]:
    for top in _FOLDERS:
        for folder, _, files in sorted(os.walk(_ROOT / top)):
            within = os.path.relpath(folder, _ROOT)
            yield from (f"{within}/{name}" for name in sorted(files) if name.endswith(_SUFFIXES))


def _extension_identity() -> tuple[int, int] | None:
    status = _EXTENSION.stat() if _EXTENSION.exists() else None
    return status and (status.st_ino, status.st_mtime_ns)


_LOADED_EXTENSION = _extension_identity()


def require_matching_extension() -> None:
    """A kernel from other sources could read the extension's structs wrongly."""
    if _extension_identity() != _LOADED_EXTENSION:
        raise UserError("kernelcut was installed again after this process started: restart it")
    for line in _EXTENSION.with_name("interface.sha256").read_text().splitlines():
        built_with, name = line.split(maxsplit=1)
        header = CSRC / name
        if not header.exists() or hashlib.sha256(header.read_bytes()).hexdigest() != built_with:
            raise UserError(f"{header} has changed since kernelcut was built: build it again")
