"""Adds the kernels that a workload uses to a ``kernels.toml``."""

from __future__ import annotations

import os
import shutil
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

from ..declare.library import Library
from ..declare.option import Config
from ..errors import UserError
from ..given import expanded
from . import config, options
from .selection import points_of
from .selector import parse


def record_points(
    library: Library,
    path: str | os.PathLike[str],
    points: Iterable[Any],
    backend: str,
    arch: object = None,
) -> None:
    """Adds points that ran on a backend to a file that the ``config`` option builds."""
    library.backend(backend)
    for point in library.ordered(points):
        selector = library.selector([point])
        record(library, os.fspath(path), selector, backend, str(arch) if arch else None)


def record(library: Library, path: str, selector: str, backend: str, arch: str | None) -> None:
    """Any number of processes may record into one file, and any of them may be killed."""
    target = expanded(path).resolve()
    try:
        with _locked(target):
            before = options.load_file(target, library)
            before = before if before.text else _new(library, target)
            after = _with_use(library, before, selector, backend, arch)
            if after is not before:
                _replace(target, after.text)
        _warn_if_excluded(library, after, selector)
    except (UserError, OSError) as error:
        variable = f"{library.name.upper()}_RECORD"
        raise ValueError(f"{variable}: cannot record into {target}: {error}") from None


def _new(library: Library, path: Path) -> Config:
    command = f"pip install . -C{library.name}.config=THIS_FILE"
    comment = f"# Recorded through {library.name.upper()}_RECORD. To build it: {command}"
    return config.parse(path, f"{comment}\nschema = {config.SCHEMA}\n")


def _with_use(
    library: Library, file: Config, selector: str, backend: str, arch: str | None
) -> Config:
    # A file that leaves backends or archs to their defaults keeps doing so: a list would narrow it.
    is_new = not file.settings.keys() - {"schema"}
    backends = [word.lower() for word in _words(file, "backends")]
    adds_backend = (is_new or bool(backends)) and backend not in backends
    if adds_backend:
        file = _adding(file, "backends", backend)
    listed = {
        str(each) for word in _words(file, "archs") for each in options.parse_archs(library, word)
    }
    if arch and (adds_backend or listed) and arch not in listed:
        file = _adding(file, "archs", arch)
    if selector not in (term.text for item in file.items("select") for term in item.split(";")):
        file = _adding(file, "select", selector)
    return file


def _warn_if_excluded(library: Library, file: Config, selector: str) -> None:
    """Exclusions apply last, and are the user's to remove."""
    points = points_of(library, parse(selector, library.axes)[0], {})
    for given in (part for item in file.items("select") for part in item.split(";")):
        if given.text.startswith("!"):
            (term,) = parse(given.text, library.axes, given.where)
            if any(map(library.matcher(term), points)):
                message = f"{library.name}: {term.origin} excludes {selector}, which was used"
                warnings.warn(message, RuntimeWarning, stacklevel=2)


def _words(file: Config, option: str) -> list[str]:
    return [word.text for item in file.items(option) for word in item.words()]


def _adding(file: Config, option: str, item: str) -> Config:
    """The file with one more item in an option's list, and all else as it was written."""
    import tomlkit  # here, since a build has no need of it
    from tomlkit.items import Array, Item

    bom = "\ufeff" if file.text.startswith("\ufeff") else ""
    newline = "\r\n" if "\r\n" in file.text else "\n"
    document = tomlkit.parse(file.text.removeprefix(bom).replace(newline, "\n"))
    key = next((key for key in document if key.lower() == option), option)
    if key not in document:
        document[key] = tomlkit.array()
    elif not isinstance(document[key], Array):
        document[key] = tomlkit.array(f"[{cast(Item, document.item(key)).as_string()}]")
    listed = cast(Array, document[key])
    if "\n" in listed.as_string():
        listed.add_line(item)  # append() loses a comma that has to go before a comment
    else:
        listed.multiline(True).append(item)
    return config.parse(file.path, bom + document.as_string().replace("\n", newline))


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """The lock ends with its process, and its file is not left beside the user's."""
    from filelock import FileLock  # here, since a build has no need of it

    lock = path.with_name(f".{path.name}.lock")
    path.open("ab").close()
    with FileLock(lock):
        try:
            yield
        finally:
            lock.unlink()  # whoever waits for it then locks a new one


def _replace(path: Path, text: str) -> None:
    draft = path.with_name(f".{path.name}.new")
    with draft.open("wb") as file:
        file.write(text.encode())
        file.flush()
        os.fsync(file.fileno())
    shutil.copymode(path, draft)
    draft.replace(path)
