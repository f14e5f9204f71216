"""The folder that holds an install's added kernels.

A kernel is a library and a record. The record is written last and removed first, and both appear
by a rename, so a reader needs no lock and never meets half a kernel.
"""

from __future__ import annotations

import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ..compile.kit import digest
from ..compile.toolchain import cpu_features
from ..errors import UserError
from .locking import locked_folder
from .sources import Sources
from .trust import Trust, UntrustedError

_INSTALL_FOLDER = re.compile(r"[0-9a-f]{32}-[0-9a-f]{32}")
_SCRATCH_PREFIX = "building-"
_DAMAGE = (FileNotFoundError, ValueError, TypeError, KeyError)


class NoHomeError(UserError):
    """There is no place for a cache, so there is none."""


@dataclass(frozen=True)
class Record:
    entry: Mapping[str, Any]  # for the manifest
    requested: list[Mapping[str, Any]]  # the points that it was built for
    target: Mapping[str, Any] | None  # its GPU archs, as in the manifest
    compiler: str
    key: str  # of its source, compiler and flags
    size: int  # of its library
    digest: str
    cpu_features: Sequence[str]  # that it needs, if it was compiled for its machine's very CPU

    @property
    def name(self) -> str:
        return str(self.entry["name"])

    @property
    def library(self) -> str:
        return f"{self.name}.{self.digest}.so"


class Cache:
    def __init__(self, library: str, manifest_json: str, sources: Sources) -> None:
        self._library, self._sources = library, sources
        self._build_digest = digest(manifest_json)
        self.variable = f"{library}_cache".upper()
        self.trust = Trust(self.variable)

    @property
    def root(self) -> Path:
        base = os.environ.get("XDG_CACHE_HOME", "")
        usual = os.path.join(base if os.path.isabs(base) else "~/.cache", self._library)
        path = os.path.expanduser(os.environ.get(self.variable, "").strip() or usual)
        if path.startswith("~"):
            raise NoHomeError(
                f"there is no home folder for {path}: set {self.variable} to the full path of a "
                "folder of your own"
            )
        return Path(os.path.realpath(path))

    @property
    def folder(self) -> Path:
        """Named for what the install holds, so an upgrade or another selection starts empty."""
        return self.root / f"{self._build_digest}-{self._sources_digest}"

    @cached_property
    def _sources_digest(self) -> str:
        return self._sources.digest()

    def require_same_sources(self) -> None:
        if self._sources_digest != self._sources.digest():
            raise UserError(
                f"{self._library}'s sources have changed since this process started: restart it"
            )

    def require_usable(self) -> None:
        root, folder = self.root, self.folder
        self.trust.require_root(root)
        if os.path.lexists(folder):
            self.trust.require_own(folder)
        mounted = next(filter(Path.exists, (folder, *folder.parents)))
        if os.statvfs(mounted).f_flag & os.ST_NOEXEC:
            raise UserError(
                f"{root} is on a noexec mount, from which no kernel can be loaded: set "
                f"{self.variable} to a folder on another"
            )

    def read(self) -> tuple[dict[str, Record], list[str]]:
        """The usable records by name, and why any others are not."""
        records, problems = {}, []
        try:
            # An install that nothing was added to does not pay for the digest of its sources.
            if not any(name.startswith(self._build_digest) for name in os.listdir(self.root)):
                return {}, []
            folder = self.folder
            names = sorted(name for name in os.listdir(folder) if name.endswith(".json"))
            self._sources.require_matching_extension()
            self.require_usable()
        except (FileNotFoundError, NotADirectoryError, NoHomeError):
            return {}, []
        except PermissionError as error:
            return {}, [self._unreadable(error)]
        except (UserError, OSError) as error:
            return {}, [str(error)]
        for path in (folder / name for name in names):
            try:
                record = self._record_at(path)
                if record.cpu_features and not cpu_features().issuperset(record.cpu_features):
                    problems.append(
                        f"the added kernel {record.name} was compiled with -march=native for "
                        "another CPU: add it again"
                    )
                else:
                    records[record.name] = record
            except UntrustedError as error:
                problems.append(str(error))
            except PermissionError as error:
                problems.append(self._unreadable(error))
            except _DAMAGE:
                if path.exists():  # or else another process has just removed it
                    problems.append(damage_of(path.stem))
        return records, list(dict.fromkeys(problems))

    def _unreadable(self, error: PermissionError) -> str:
        return (
            f"{error.filename} cannot be read, so no added kernel in it is used: have its owner "
            f"run `chmod -R a+rX` on {self.root}, or set {self.variable} to a folder of your own"
        )

    def _record_at(self, path: Path) -> Record:
        self.trust.require_own(path)
        record = Record(**json.loads(path.read_bytes()))
        library = path.with_name(record.library)
        if record.name != path.stem or self.trust.require_own(library).st_size != record.size:
            raise ValueError(path)
        return record

    def is_intact(self, record: Record) -> bool:
        """Reads the whole library, so this is asked only of those that are about to matter."""
        try:
            path = self.folder / record.library
            self.require_usable()
            self.trust.require_own(path)
            return digest(path.read_bytes()) == record.digest
        except (UserError, OSError):
            return False

    @contextmanager
    def locked(self) -> Iterator[None]:
        """For writers."""
        self.require_usable()
        with locked_folder(self.folder):
            self.require_usable()  # of what another user may have made in between
            self._sweep()
            yield

    def _sweep(self) -> None:
        """Deletes what a killed build left, damaged records, and libraries that no record names."""
        for scratch in self.folder.glob(f"{_SCRATCH_PREFIX}*"):
            shutil.rmtree(scratch, ignore_errors=True)
        wanted = set()
        for path in self.folder.glob("*.json"):
            try:
                wanted.add(self._record_at(path).library)
            except _DAMAGE:
                path.unlink()
        for library in self.folder.glob("*.so"):
            if library.name not in wanted:
                library.unlink()

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """A folder to build in, under the lock. Its files can be renamed into the cache."""
        # No TemporaryDirectory, which a forked child would delete as it exits.
        path = Path(tempfile.mkdtemp(prefix=_SCRATCH_PREFIX, dir=self.folder))
        try:
            yield path
        finally:
            shutil.rmtree(path, ignore_errors=True)

    def keep(self, path: Path, name: str) -> None:
        """Moves a finished file from the scratch folder into the cache."""
        path.chmod(0o644)  # whatever the umask. The folder's mode keeps it private.
        with path.open("rb") as file:
            os.fsync(file.fileno())
        path.replace(self.folder / name)

    def publish(self, record: Record, library: Path) -> None:
        draft = library.with_suffix(".json")
        draft.write_text(json.dumps(asdict(record)))
        self.keep(library, record.library)
        self.keep(draft, f"{record.name}.json")

    def remove(self, names: Sequence[str]) -> None:
        with self.locked():
            for name in names:
                (self.folder / f"{name}.json").unlink(missing_ok=True)
            self._sweep()

    def remove_folders(self, own: bool, others: bool) -> int:
        """Gives the number of their kernels. It waits for a build that is under way."""
        count = 0
        for path in sorted(self.root.glob("*")):
            is_ours = _INSTALL_FOLDER.fullmatch(path.name) and not path.is_symlink()
            if is_ours and (own if path == self.folder else others):
                with locked_folder(path):
                    for record in list(path.glob("*.json")):
                        record.unlink()
                        count += 1
                    shutil.rmtree(path)
        return count


def damage_of(name: str) -> str:
    return f"the added kernel {name} is damaged: add it again, or run `remove --all`"
