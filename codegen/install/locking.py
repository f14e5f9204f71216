"""One writer at a time in a folder, among all threads and processes."""

from __future__ import annotations

import fcntl
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# A POSIX lock belongs to a process: a forked child does not inherit it, and threads share it.
_among_threads: dict[Path, threading.Lock] = {}
os.register_at_fork(after_in_child=_among_threads.clear)


@contextmanager
def locked_folder(path: Path) -> Iterator[None]:
    """Makes a private folder and locks it. The system releases the lock when its process dies."""
    with _among_threads.setdefault(path, threading.Lock()):
        while True:
            for each in (*reversed(path.parents), path):
                if not each.exists():
                    each.mkdir(mode=0o700, exist_ok=True)
            descriptor = os.open(path / "lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            try:
                fcntl.lockf(descriptor, fcntl.LOCK_EX)
                if os.fstat(descriptor).st_nlink:  # or else the last holder removed the folder
                    yield
                    return
            finally:
                os.close(descriptor)
