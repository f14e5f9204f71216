"""``KERNELCUT_RECORD``: adds the kernels that a workload uses to a ``kernels.toml``."""

from __future__ import annotations

import fcntl
import os
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kernelcut.codegen import UserError, archs, config, options
from kernelcut.codegen.families import LIBRARY
from kernelcut.codegen.selection import points_of
from kernelcut.codegen.selector import parse

_HEADER = f"""\
# Recorded through KERNELCUT_RECORD. To build it: pip install . -Ckernelcut.config=THIS_FILE
schema = {config.SCHEMA}
"""


def record(path: str, selector: str, backend: str, arch: str | None) -> None:
    """Any number of processes may record into one file, and any of them may be killed."""
    target = Path(path).expanduser().resolve()
    try:
        with _locked(target):
            before = options.load_file(target, LIBRARY)
            after = _with_use(before, selector, backend, arch)
            if after is not before:
                _replace(target, after.text)
        _warn_if_excluded(after, selector)
    except (UserError, OSError) as error:
        raise ValueError(f"KERNELCUT_RECORD: cannot record into {target}: {error}") from None


def _with_use(file: config.Config, selector: str, backend: str, arch: str | None) -> config.Config:
    # A file that leaves backends or archs to their defaults keeps doing so: a list would narrow it.
    is_new = not file.settings.keys() - {"schema"}
    if not file.text:
        file = config.Config(file.path, _HEADER, {})
    backends = [word.lower() for word in _words(file, "backends")]
    adds_backend = (is_new or bool(backends)) and backend not in backends
    if adds_backend:
        file = file.adding("backends", backend)
    listed = {str(each) for word in _words(file, "archs") for each in archs.parse(word)}
    if arch and (adds_backend or listed) and arch not in listed:
        file = file.adding("archs", arch)
    if selector not in (term.text for item in file.items("select") for term in item.split(";")):
        file = file.adding("select", selector)
    return file


def _warn_if_excluded(file: config.Config, selector: str) -> None:
    """Exclusions apply last, and are the user's to remove."""
    points = points_of(LIBRARY, parse(selector, LIBRARY.axes)[0], {})
    for given in (part for item in file.items("select") for part in item.split(";")):
        if given.text.startswith("!"):
            (term,) = parse(given.text, LIBRARY.axes, given.where)
            if any(map(term.matches, points)):
                message = f"kernelcut: {term.origin} excludes {selector}, which was used"
                warnings.warn(message, RuntimeWarning, stacklevel=2)


def _words(file: config.Config, option: str) -> list[str]:
    return [word.text for item in file.items(option) for word in item.words()]


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """The lock is on the file itself, so none is left behind, and it ends with its process."""
    while True:
        with path.open("ab") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            try:
                # Whoever held it may have replaced the file meanwhile.
                if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                    yield
                    return
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)  # closing would leave it to a forked child


def _replace(path: Path, text: str) -> None:
    draft = path.with_name(f".{path.name}.new")
    with draft.open("wb") as file:
        file.write(text.encode())
        file.flush()
        os.fsync(file.fileno())
    shutil.copymode(path, draft)
    draft.replace(path)
