"""What a build leaves beside its extension, so that kernels can be added to it later."""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

_INCLUDE = re.compile(rb'^\s*#\s*include\s*["<]([^">]+)', re.MULTILINE)


def digest(*parts: str | bytes) -> str:
    summed = hashlib.sha256()
    for part in parts:
        data = os.fsencode(part)
        summed.update(len(data).to_bytes(8, "little") + data)
    return summed.hexdigest()[:32]


@dataclass(frozen=True)
class Kit:
    """Its paths are relative to the extension's folder, or absolute in an editable install."""

    folders: Sequence[str]  # to include from
    shared: Mapping[str, Sequence[str]]  # by backend, the sources that its kernels link
    variables: Sequence[str]  # of the environment, from which its build system takes flags
    # A kernel and the extension must agree on the types that pass between them. These are digests
    # of the generated headers, and of each header that those include.
    generated: str
    interface: Mapping[str, str]

    @classmethod
    def of(
        cls,
        places: Mapping[Path, str],
        shared: Mapping[str, Iterable[Path]],
        variables: Sequence[str],
        headers: Mapping[str, str],
    ) -> Kit:
        """``places`` gives each of the library's folders its path in the install."""

        def installed(path: Path) -> str:
            folder = next(each for each in places if path.is_relative_to(each))
            return str(places[folder] / path.relative_to(folder))

        return cls(
            list(places.values()),
            {backend: sorted(map(installed, paths)) for backend, paths in shared.items()},
            variables,
            digest_of_headers(headers),
            {installed(path): digest(path.read_bytes()) for path in _included(headers, [*places])},
        )

    @classmethod
    def read(cls, folder: Path, library: str) -> Kit:
        return cls(**json.loads(kit_file(folder, library).read_bytes()))

    def write(self, folder: Path, library: str) -> None:
        kit_file(folder, library).write_text(json.dumps(asdict(self), indent=1, sort_keys=True))


def kit_file(folder: Path, library: str) -> Path:
    return folder / f"{library}_kit.json"


def flags_file(folder: Path, library: str, key: str) -> Path:
    """The library's own flags for a backend, or for a language of CMake, one on each line."""
    return folder / f"{library}_flags_{key}.txt"


def places_of(library: str, folders: Sequence[Path], in_place: bool) -> dict[Path, str]:
    """The first folder keeps its name. cmake/kit.cmake installs them to these very places."""
    names = [f"{library}_headers/{at}" if at else path.name for at, path in enumerate(folders)]
    real = (folder.resolve() for folder in folders)
    return {path: str(path) if in_place else name for path, name in zip(real, names, strict=True)}


def digest_of_headers(headers: Mapping[str, str]) -> str:
    return digest(*(part for item in sorted(headers.items()) for part in item))


def _included(headers: Mapping[str, str], folders: Sequence[Path]) -> set[Path]:
    found: set[Path] = set()
    unread = [(text.encode(), folders[0]) for text in headers.values()]
    while unread:
        text, beside = unread.pop()
        for name in map(os.fsdecode, _INCLUDE.findall(text)):
            paths = (Path(os.path.normpath(folder / name)) for folder in (beside, *folders))
            path = next(filter(Path.is_file, paths), None)
            if path and path not in found and any(map(path.is_relative_to, folders)):
                found.add(path)
                unread.append((path.read_bytes(), path.parent))
    return found
