"""How many compilers may run at once."""

from __future__ import annotations

import os
from pathlib import Path

from ..errors import UserError
from .launcher.gate import LEAST_MB, MEMORY_MARGIN
from .launcher.machine import core_count, free_memory_mb


def job_count(peak_memory_mb: float, root: Path = Path("/")) -> int:
    """``MAX_JOBS``, or else as many as there are cores and free memory for."""
    if chosen := chosen_job_count():
        return chosen
    each = max(LEAST_MB, peak_memory_mb) * MEMORY_MARGIN
    return max(1, min(core_count(root), int(free_memory_mb(root) / each)))


def chosen_job_count() -> int | None:
    given = os.environ.get("MAX_JOBS", "").strip()
    if given and not (given.isdecimal() and int(given)):
        raise UserError(f"MAX_JOBS must be a positive integer, got {given!r}")
    return int(given) if given else None
