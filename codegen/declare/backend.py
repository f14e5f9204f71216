"""What a backend declares."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from .arch_scheme import Archs
from .compiler import Compiler
from .cost import Cost

_USUAL_COST = Cost(2, 200, 0.05)
_NO_COST = Cost(0, 0, 0)


@dataclass(frozen=True)
class Backend:
    name: str
    suffix: str  # of its units
    unit_cost: Cost = _USUAL_COST  # where nothing like the unit has been measured
    # Finds its compiler, given the one that CMake chose or "". None for the host's C++ compiler.
    find: Callable[[str], Compiler | None] | None = None
    missing: str = ""  # where `find` looked
    requires: tuple[str, ...] = ()  # the packages that its kernels need at run time
    usual: bool = True  # a default build that must leave it out says so
    program: str = ""  # in place of `find`, the name of a compiler on PATH
    archs: Archs | None = None
    # What its compiler needs for any unit of a shared library. A script passes its own.
    flags: Sequence[str] = field(default=(), hash=False)
    # Given its compiler, its objects and a folder to work in, what the host's linker needs too.
    link: Callable[[str, Sequence[str], Path], list[str]] | None = None
    # For the units of a tuned family, so that a built kernel is as fast as when it was timed.
    tuned_flags: tuple[str, ...] = ()
    compiler_option: str = ""  # of `generate`, which names its compiler
    language: str = "CXX"  # in CMake
    script: Path | None = None  # adds its units to a CMake target, where a language is not enough
    # Whether this machine has its device. A default build then fails rather than leave it out.
    has_device: Callable[[], bool] | None = None
    base_cost: Cost = _NO_COST  # of CMake's checks of its compiler, and of its runtime
    variable: str = ""  # of the environment, with the user's flags for its compiler
    # Given its compiler, the user's flags and the library's, how a command starts.
    command: Callable[[str, Sequence[str], Sequence[str]], list[str]] | None = None
    # Given how a command starts, raises UserError if that would change the kernels' arithmetic.
    check: Callable[[Sequence[str]], None] | None = None
    # Given the C++ compiler's command, the one that its own compiler should call, or "".
    host: Callable[[Sequence[str]], str] | None = None
    # Why this machine could not run what a compiler of its makes, if there is a reason.
    problem: Callable[[Compiler], str | None] | None = None
    # Flags that let a unit use so many threads. They must not change its code.
    threaded: Callable[[int], list[str]] | None = None

    def __post_init__(self) -> None:
        if self.program and not self.find:
            vars(self).update(find=self._find_program, missing=f"{self.program} is not on PATH")

    def _find_program(self, given: str) -> Compiler | None:
        path = shutil.which(given or self.program)
        return Compiler(path, self.program, "") if path else None


# Those that every library can use, by name. The Compile stage enters them.
BACKENDS: dict[str, Backend] = {}

USUAL = ("cpu", "cuda")  # of a family that lists no implementations
