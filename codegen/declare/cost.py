"""What compiling something takes."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Cost:
    cpu_seconds: float
    peak_memory_mb: float
    binary_mb: float
