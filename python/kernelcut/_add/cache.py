"""The folder that holds an install's added kernels.

A kernel is a library and a record. The record is written last and removed first, and both appear
by a rename, so a reader needs no lock and never meets half a kernel.
"""

from __future__ import annotations

import fcntl
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Any

from kernelcut import _C
from kernelcut._add import sources, trust
from kernelcut.codegen import UserError

_INSTALL_FOLDER = re.compile(r"[0-9a-f]{32}-[0-9a-f]{32}")
_SCRATCH_PREFIX = "building-"
_DAMAGE = (FileNotFoundError, ValueError, TypeError, KeyError)


@dataclass(frozen=True)
class Record:
    entry: Mapping[str, Any]  # for the manifest
    requested: list[Mapping[str, Any]]  # the points that it was built for
    target: Mapping[str, Any] | None  # its GPU archs, as in the manifest
    compiler: str
    key: str  # of its source, compiler and flags
    size: int  # of its library
    digest: str

    @property
    def name(self) -> str:
        return str(self.entry["name"])

    @property
    def library(self) -> str:
        return f"{self.name}.{self.digest}.so"


def root() -> Path:
    if given := os.environ.get("KERNELCUT_CACHE", "").strip():
        return Path(os.path.realpath(os.path.expanduser(given)))
    base = os.environ.get("XDG_CACHE_HOME", "")
    base = base if os.path.isabs(base) else os.path.expanduser("~/.cache")
    return Path(os.path.realpath(os.path.join(base, "kernelcut")))


@cache
def _build_digest() -> str:
    return sources.digest(_C.manifest_json())


@cache
def folder() -> Path:
    """Named for what the install holds, so an upgrade or another selection starts empty."""
    return root() / f"{_build_digest()}-{sources.sources_digest()}"


def require_same_sources() -> None:
    if not folder().name.endswith(sources.sources_digest()):
        raise UserError("kernelcut's sources have changed since this process started: restart it")


def require_trusted() -> None:
    trust.require_safe_parents(folder().parent)
    for each in filter(os.path.lexists, (folder().parent, folder())):
        trust.require_own(each)


def read() -> tuple[dict[str, Record], list[str]]:
    """The usable records by name, and why any others are not."""
    records, problems = {}, []
    try:
        # An install that nothing was added to does not pay for the digest of its sources.
        if not any(root().glob(f"{_build_digest()}-*")) or not folder().exists():
            return {}, []
        sources.require_matching_extension()
        require_trusted()
        paths = sorted(folder().glob("*.json"))
    except (UserError, OSError) as error:
        return {}, [str(error)]
    for path in paths:
        try:
            records[path.stem] = _record_at(path)
        except (trust.UntrustedError, PermissionError) as error:
            problems.append(str(error))
        except _DAMAGE:
            if path.exists():  # or else another process has just removed it
                problems.append(damage_of(path.stem))
    return records, problems


def damage_of(name: str) -> str:
    return f"the added kernel {name} is damaged: add it again, or run `kernelcut remove --all`"


def _record_at(path: Path) -> Record:
    trust.require_own(path)
    record = Record(**json.loads(path.read_bytes()))
    if (
        record.name != path.stem
        or trust.require_own(folder() / record.library).st_size != record.size
    ):
        raise ValueError(path)
    return record


def is_intact(record: Record) -> bool:
    """Reads the whole library, so this is asked only of those that are about to matter."""
    path = folder() / record.library
    try:
        require_trusted()
        trust.require_own(path)
        return sources.digest(path.read_bytes()) == record.digest
    except (UserError, OSError):
        return False


@contextmanager
def locked() -> Iterator[None]:
    """For writers."""
    require_trusted()
    with _lock(folder()):
        require_trusted()  # of what another user may have made in between
        _sweep()
        yield


@contextmanager
def _lock(path: Path) -> Iterator[None]:
    """Makes a folder and locks it. The system releases the lock when its process dies."""
    while True:
        for each in (*reversed(path.parents), path):
            if not each.exists():
                each.mkdir(mode=0o700, exist_ok=True)
        descriptor = os.open(path / "lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            if os.fstat(descriptor).st_nlink:  # or else the last holder removed the folder
                yield
                return
        finally:
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing would leave it to a forked child
            os.close(descriptor)


def _sweep() -> None:
    """Deletes what a killed build left, damaged records, and libraries that no record names."""
    for scratch in folder().glob(f"{_SCRATCH_PREFIX}*"):
        shutil.rmtree(scratch, ignore_errors=True)
    wanted = set()
    for path in folder().glob("*.json"):
        try:
            wanted.add(_record_at(path).library)
        except _DAMAGE:
            path.unlink()
    for library in folder().glob("*.so"):
        if library.name not in wanted:
            library.unlink()


@contextmanager
def scratch() -> Iterator[Path]:
    """A folder to build in, under the lock. Its files can be renamed into the cache."""
    with tempfile.TemporaryDirectory(
        prefix=_SCRATCH_PREFIX, dir=folder(), ignore_cleanup_errors=True
    ) as name:
        yield Path(name)


def keep(path: Path, name: str) -> None:
    """Moves a finished file from the scratch folder into the cache."""
    path.chmod(0o644)  # whatever the umask. The folder's mode keeps it private.
    with path.open("rb") as file:
        os.fsync(file.fileno())
    path.replace(folder() / name)


def publish(record: Record, library: Path) -> None:
    draft = library.with_suffix(".json")
    draft.write_text(json.dumps(asdict(record)))
    keep(library, record.library)
    keep(draft, f"{record.name}.json")


def remove(names: list[str]) -> None:
    with locked():
        for name in names:
            (folder() / f"{name}.json").unlink(missing_ok=True)
        _sweep()


def remove_folder(path: Path) -> int:
    """Gives the number of its kernels. It waits for a build that is under way."""
    with _lock(path):
        records = list(path.glob("*.json"))
        for record in records:
            record.unlink()
        shutil.rmtree(path)
    return len(records)


def install_folders() -> list[Path]:
    """Of every install and version that has used this cache. Nothing else in it is ours."""
    found = (path for path in root().glob("*") if _INSTALL_FOLDER.fullmatch(path.name))
    return sorted(path for path in found if not path.is_symlink())
