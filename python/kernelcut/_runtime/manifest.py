"""What this install holds: the kernels of its extension, and those that were added to it."""

from __future__ import annotations

import copy
import warnings
from functools import cache
from typing import Any

from kernelcut._add import cache as added, loading
from kernelcut._add.contents import Contents

# Libraries that this process found to differ from their records.
_damaged: set[str] = set()


def manifest() -> dict[str, Any]:
    """The kernels of this install, with the options and compilers that built them.

    The entry of a kernel from ``kernelcut add`` has ``"added": True``.
    """
    refresh()
    return copy.deepcopy(dict(inventory().manifest))


@cache
def inventory() -> Contents:
    """Shared, so never changed."""
    return Contents(_usable_records())


def refresh() -> bool:
    """Takes in what was added or removed since this process last looked. True if anything was."""
    has_changed = _usable_records() != inventory().added
    if has_changed:
        inventory.cache_clear()
    return has_changed


def admit(name: str) -> bool:
    """Whether a kernel may be launched. A damaged library leaves the inventory."""
    record = inventory().added.get(name)
    if record is None or loading.is_loaded(record) or added.is_intact(record):
        return True
    if (added.folder() / record.library).exists():  # or else another process has removed it
        _warn_once(added.damage_of(name))
    _damaged.add(record.library)
    inventory.cache_clear()
    return False


def _usable_records() -> dict[str, added.Record]:
    records, problems = added.read()
    for problem in problems:
        _warn_once(problem)
    return {
        name: record
        for name, record in records.items()
        if record.library not in _damaged or added.is_intact(record)
    }


@cache
def _warn_once(message: str) -> None:
    warnings.warn(f"kernelcut: {message}", RuntimeWarning, stacklevel=2)
