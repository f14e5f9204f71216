"""What an install holds now: the kernels of its extension, and those that were added to it."""

from __future__ import annotations

import ctypes
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

from ..declare.library import Library
from .cache import Cache, Record, damage_of
from .contents import Contents
from .sources import Sources
from .tables import Tables

Opener = Callable[[Path, str], ctypes.CDLL]  # of a library's path and its backend


class Holdings:
    def __init__(
        self,
        library: Library,
        extension: ModuleType,
        program: Callable[[], Sequence[str]],
        opener: Opener,
    ) -> None:
        self.library, self._program, self._opener = library, program, opener
        self._manifest_json: str = extension.manifest_json()
        self.sources = Sources(library, extension)
        self.cache = Cache(library.name, self._manifest_json, self.sources)
        self.tables = Tables(library, self.sources.extension)
        self._inventory: Contents | None = None
        self._is_frozen = False
        # These go by a library's name, which holds its digest.
        self._opened: dict[str, tuple[Record, ctypes.CDLL]] = {}
        self._addresses: dict[str, int] = {}
        self._damaged: set[str] = set()
        self._unloadable: set[str] = set()
        self._warned: set[str] = set()

    @property
    def inventory(self) -> Contents:
        """As of the last ``refresh``. It is shared, so it is replaced and never changed."""
        inventory = self._inventory
        if inventory is None:
            inventory = self._inventory = self._contents(self._usable_records())
        return inventory

    def refresh(self) -> bool:
        """Takes in what was added or removed since this process last looked. True if any was."""
        if self._is_frozen or (records := self._usable_records()) == self.inventory.added:
            return False
        self._inventory = self._contents(records)
        return True

    @contextmanager
    def frozen(self) -> Iterator[None]:
        """Meanwhile, what other processes add or remove goes unseen."""
        self.refresh()
        before, self._is_frozen = self._is_frozen, True
        try:
            yield
        finally:
            self._is_frozen = before

    def admit(self, name: str) -> bool:
        """Whether a kernel may be launched. A damaged library leaves the inventory."""
        record = self.inventory.added.get(name)
        if record is None or record.library in self._opened or self.cache.is_intact(record):
            return True
        if (self.cache.folder / record.library).exists():  # or else another process removed it
            self._warn_once(damage_of(name))
        self._damaged.add(record.library)
        self._inventory = None
        return False

    def open(self, record: Record) -> ctypes.CDLL:
        """The library of an added kernel that was admitted. Raises RuntimeError if it cannot be."""
        if record.library not in self._opened:
            try:
                holder = self._opener(self.cache.folder / record.library, record.entry["backend"])
            except OSError as error:  # such as from a machine with a newer libc
                raise RuntimeError(
                    f"the added kernel {record.name} does not load: {error}. Run `remove --all`, "
                    f"or set {self.cache.variable} to another folder"
                ) from None
            self._opened.setdefault(record.library, (record, holder))
        return self._opened[record.library][1]

    def load(self, record: Record) -> int:
        """Puts an admitted kernel into the C++ tables, and gives its ``Table::Kernel``."""
        if record.library not in self._addresses:
            holder = self.open(record)
            kernel = self.inventory.kernels.get(record.name)
            kernel = kernel or self._contents({record.name: record}).kernels[record.name]
            self._addresses.setdefault(record.library, self.tables.add(kernel, holder))
        return self._addresses[record.library]

    def load_all(self) -> None:
        """One that does not load leaves the inventory, with a warning."""
        for name, record in self.inventory.added.items():
            try:
                if self.admit(name):
                    self.load(record)
            except RuntimeError as error:
                self._warn_once(str(error))
                self._unloadable.add(record.library)
                self._inventory = None

    def problems(self) -> list[str]:
        """Why any added kernel is of no use here. It reads and opens them all."""
        records, problems = self.cache.read()
        for name, record in records.items():
            try:
                if self.cache.is_intact(record):
                    self.open(record)
                else:
                    problems.append(damage_of(name))
            except RuntimeError as error:
                problems.append(str(error))
        return list(dict.fromkeys(problems))

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(f"{self.library.name}: {message}", RuntimeWarning, stacklevel=2)

    def _contents(self, records: dict[str, Record]) -> Contents:
        return Contents(self.library, self._manifest_json, records, self._program)

    def _usable_records(self) -> dict[str, Record]:
        """A kernel that this process has loaded stays, whatever becomes of its files."""
        records, problems = self.cache.read()
        for problem in problems:
            self._warn_once(problem)
        return {record.name: record for record, _ in list(self._opened.values())} | {
            name: record
            for name, record in records.items()
            if record.library not in self._unloadable
            and (record.library not in self._damaged or self.cache.is_intact(record))
        }
