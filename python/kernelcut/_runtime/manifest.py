"""What this install holds: the kernels of its extension, and those that were added to it."""

from __future__ import annotations

import copy
import ctypes
import shutil
import sys
from pathlib import Path
from typing import Any

from kernelcut import _C
from kernelcut.codegen import Contents, Installed
from kernelcut.codegen.families import LIBRARY


def _program() -> list[str]:
    """The command's name alone, if that runs this very install."""
    script = shutil.which("kernelcut")
    is_own = script and Path(script).parent == Path(sys.executable).parent
    return ["kernelcut"] if is_own else [sys.executable, "-m", "kernelcut"]


def _open(path: Path, backend: str) -> ctypes.CDLL:
    if backend == "sycl":
        from kernelcut._runtime import sycl

        return sycl.load(path)
    return ctypes.CDLL(str(path))


# The router loads an added kernel when a call first needs it.
INSTALLED = Installed(LIBRARY, _C, lazy=True, program=_program, opener=_open)


def manifest() -> dict[str, Any]:
    """The kernels of this install, with the options and compilers that built them.

    The entry of a kernel from ``kernelcut add`` has ``"added": True``.
    """
    INSTALLED.refresh()
    return copy.deepcopy(dict(inventory().manifest))


def inventory() -> Contents:
    return INSTALLED.inventory
