"""Compilers, and the one for the host."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
from dataclasses import dataclass


@dataclass(frozen=True)
class Compiler:
    path: str
    vendor: str
    version: str


def host_compiler() -> str:
    """How the C++ compiler that CMake would take names itself, or "" if there is none."""
    command = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    return output_of(*command, "--version").partition("\n")[0] if shutil.which(command[0]) else ""


def output_of(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout
