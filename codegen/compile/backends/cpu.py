"""Plain C++, compiled like the binding."""

from ...declare.backend import Backend
from ...declare.cost import Cost
from ..toolchain import SCRIPTS

BACKEND = Backend(
    "cpu",
    ".cpp",
    Cost(0.5, 80, 0.01),
    script=SCRIPTS / "cpu.cmake",
    # Where the linker happens to put a loop in its cache line can change its time by a fifth.
    tuned_flags=("-falign-functions=64", "-falign-loops=32"),
)
