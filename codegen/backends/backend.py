"""What a backend declares."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ..cost import Cost
from ..toolchain import Compiler


@dataclass(frozen=True)
class Backend:
    name: str
    suffix: str  # of its units
    unit_cost: Cost  # for a family that has not measured its own
    # Finds its compiler, given the one that CMake chose or "". None for the host's C++ compiler.
    find: Callable[[str], Compiler | None] | None = None
    missing: str = ""  # where `find` looked
    requires: tuple[str, ...] = ()  # the packages that its kernels need at run time
    usual: bool = True  # a default build that must leave it out says so
