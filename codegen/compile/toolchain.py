"""The host's compiler, and where the scripts for CMake are."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

from ..errors import UserError

# Not in this folder, since find_package looks in a package's cmake/.
SCRIPTS = Path(__file__).parents[1] / "cmake"


def host_compiler() -> str:
    """How the C++ compiler that CMake would take names itself, or "" if there is none."""
    command = flags_in("CXX") or ["c++"]
    return output_of(*command, "--version").partition("\n")[0] if shutil.which(command[0]) else ""


def flags_in(variable: str) -> list[str]:
    try:
        return shlex.split(os.environ.get(variable, ""))
    except ValueError as error:
        raise UserError(f"{variable} cannot be split into words: {error}") from None


def cpu_features() -> set[str]:
    listed = re.search(r"^(?:flags|Features)\s*:(.*)", Path("/proc/cpuinfo").read_text(), re.M)
    return set(listed[1].split()) if listed else set()


def output_of(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout
