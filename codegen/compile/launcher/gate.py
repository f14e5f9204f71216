"""Holds a compiler back until there is memory for it."""

from __future__ import annotations

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from .journal import Entry, read_journal
from .machine import free_memory_mb

# A figure is for one compiler version, and some compilers run under a driver process.
MEMORY_MARGIN = 1.5
LEAST_MB = 300
# What a unit may take while none of its kind has been measured, as one written with CUTLASS does.
_PRESUMED_MB = 6000
_POLL_SECONDS = 0.05


class Running(NamedTuple):
    reserved_mb: float
    start: float


def memory_to_reserve(expected: Entry, journal: list[Entry]) -> float:
    """Caution falls with each unit of a kind that is measured, so a build speeds up by steps."""
    own = (each for each in journal if each["kind"] == expected["kind"] and "cost" in each)
    peaks = [(each["cost"]["peak_memory_mb"], each["expected_mb"]) for each in own]
    surprises = (peak for peak, known in peaks if not known or peak > known * MEMORY_MARGIN)
    most: float = max(LEAST_MB, expected["memory_mb"] or 0, *surprises) * MEMORY_MARGIN
    return most if expected["memory_mb"] else max(most, _PRESUMED_MB / (1 + len(peaks)))


@contextmanager
def admitted(folder: Path, expected: Entry, waits: bool) -> Iterator[None]:
    """Counts this process among those that run. One that dies stops counting, as its lock goes."""
    own = folder / f"running-{os.getpid()}"
    with ExitStack() as stack:
        # On a file system with no locks, the job count alone limits the build.
        with suppress(OSError), (folder / "turnstile").open("a") as turnstile:
            fcntl.flock(turnstile, fcntl.LOCK_EX)
            reserved = _wait_for_room(folder, expected) if waits else 0
            draft = folder / "admitted"
            file = stack.enter_context(draft.open("w"))
            fcntl.flock(file, fcntl.LOCK_EX)
            print(reserved, time.time(), file=file, flush=True)
            draft.replace(own)
            stack.callback(own.unlink, missing_ok=True)
        yield


def running(folder: Path) -> list[Running]:
    found = []
    for path in folder.glob("running-*"):
        with suppress(OSError), path.open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                found.append(Running(*map(float, file.read().split())))
    return found


def _wait_for_room(folder: Path, expected: Entry) -> float:
    budget = folder / "budget"
    while True:
        others = running(folder)
        needed = memory_to_reserve(expected, read_journal(folder))
        if not others:  # only now does none of the build's own compilers hold memory
            budget.write_text(str(free_memory_mb()))
            return needed
        unreserved = float(budget.read_text()) - sum(each.reserved_mb for each in others)
        if needed <= unreserved and needed <= free_memory_mb():
            return needed
        time.sleep(_POLL_SECONDS)
