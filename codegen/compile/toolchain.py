"""The host's compiler, and where the scripts for CMake are."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
from pathlib import Path

# Not in this folder, since find_package looks in a package's cmake/.
SCRIPTS = Path(__file__).parents[1] / "cmake"


def host_compiler() -> str:
    """How the C++ compiler that CMake would take names itself, or "" if there is none."""
    command = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    return output_of(*command, "--version").partition("\n")[0] if shutil.which(command[0]) else ""


def output_of(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout
