"""Text that a user gave, which remembers its file and line."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from .errors import UserError

_MAX_TEXT_MIB = 1


@dataclass(frozen=True)
class Given:
    text: str
    file: Path | None = None  # None for a flag or a variable
    line: int = 0

    @property
    def where(self) -> str:
        """What a message about it starts with."""
        return f"{self.file}:{self.line}: " if self.file else ""

    @property
    def path(self) -> Path:
        """A relative path in a file starts at that file."""
        return (self.file.parent if self.file else Path()) / expanded(self.text)

    def split(self, separators: str) -> Iterator[Given]:
        """The parts between any of these characters, stripped, each with its own line."""
        for part in re.finditer(rf"[^\s{separators}][^{separators}]*", self.text):
            line = self.line + self.text.count("\n", 0, part.start())
            yield replace(self, text=part[0].rstrip(), line=line)

    def words(self) -> Iterator[Given]:
        """The entries of a list such as ``cpu,sycl`` or ``8.0;9.0``."""
        return self.split(r"\s,;\"'")

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Puts the file and line on a mistake that is found inside."""
        try:
            yield
        except UserError as error:
            raise UserError(f"{self.where}{error}") from None


def expanded(path: str) -> Path:
    """With ``~`` as in a shell, where it stays if it names no user."""
    if "\0" in path:
        raise UserError(f"a path cannot hold a null character, got {path!r}")
    return Path(os.path.expanduser(path))


def read_bytes(path: Path, max_mib: int) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read((max_mib << 20) + 1)
    except OSError as error:
        raise UserError(f"cannot read {path.absolute()}: {error.strerror}") from None
    if len(data) > max_mib << 20:
        raise UserError(f"{path} is larger than the limit of {max_mib} MiB")
    return data


def read_text(path: Path) -> str:
    """A file as it was saved, with its line ends and any BOM."""
    data = read_bytes(path, _MAX_TEXT_MIB)
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}:{line}: not UTF-8 text: save the file as UTF-8") from None
