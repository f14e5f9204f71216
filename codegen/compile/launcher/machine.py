"""The cores and the memory that this machine, and a container on it, leave to a build."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

_MB = 1 << 20


def core_count(root: Path = Path("/")) -> int:
    return min([len(os.sched_getaffinity(0)), *_core_limits(root)])


def free_memory_mb(root: Path = Path("/")) -> float:
    return min(_free_bytes(root)) / _MB


def _free_bytes(root: Path) -> Iterator[int]:
    yield _field(root / "proc/meminfo", "MemAvailable:") * 1024
    for controller, limit, usage, cache in (
        ("", "memory.max", "memory.current", "inactive_file"),
        ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
    ):
        for group in _groups(root, controller):
            if most := _numbers(group / limit):
                # The kernel gives up cached files before it kills anything.
                yield most[0] - sum(_numbers(group / usage)) + _field(group / "memory.stat", cache)


def _core_limits(root: Path) -> Iterator[int]:
    quotas = [_numbers(group / "cpu.max") for group in _groups(root, "")]
    quotas += (
        _numbers(group / "cpu.cfs_quota_us") + _numbers(group / "cpu.cfs_period_us")
        for group in _groups(root, "cpu")
    )
    return (math.ceil(quota[0] / quota[1]) for quota in quotas if len(quota) == 2)


def _groups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup and those above it. Version 2 has the controller ""."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controller / part for part in (own, *own.parents))


def _numbers(path: Path) -> list[int]:
    """No limit is written as "max" or -1, and gives no number."""
    return [int(word) for word in _text(path).split() if word.isdecimal()]


def _field(path: Path, name: str) -> int:
    match = re.search(rf"^{name}\s+(\d+)", _text(path), re.MULTILINE)
    return int(match[1]) if match else 0


def _text(path: Path) -> str:
    return path.read_text() if path.is_file() else ""
