"""What this machine can compile, and which GPUs it has."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import subprocess
from dataclasses import dataclass

from .archs import Arch, parse
from .errors import UserError


@dataclass(frozen=True)
class Compiler:
    path: str
    vendor: str
    version: str


@dataclass(frozen=True)
class Nvcc(Compiler):
    archs: frozenset[Arch]


def find_nvcc(given: str = "") -> Nvcc | None:
    if named := given or os.environ.get("CUDACXX"):
        path = shutil.which(named)
        if path is None:
            raise UserError(f"the CUDA compiler {named!r} (CUDACXX) is not a program")
    else:
        homes = filter(None, map(os.environ.get, ("CUDA_HOME", "CUDA_PATH")))
        places = [*(f"{home}/bin/nvcc" for home in homes), "nvcc"]
        path = next(filter(None, map(shutil.which, places)), None)
        if path is None:
            return None
    version = re.search(r"V([0-9.]+)", _output(path, "--version"))
    if version is None:
        raise UserError(f"{path} does not answer --version as nvcc does")
    listed = _output(path, "--list-gpu-arch").split()
    return Nvcc(path, "NVIDIA", version[1], frozenset(a for entry in listed for a in parse(entry)))


def host_compiler() -> str:
    """How the C++ compiler that CMake would take names itself, or "" if there is none."""
    command = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    return _output(*command, "--version").partition("\n")[0] if shutil.which(command[0]) else ""


def present_gpus() -> str:
    """The compute capabilities of this machine's GPUs, as an arch list."""
    if not shutil.which("nvidia-smi"):
        return ""
    listing = _output("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")
    return ";".join(re.findall(r"^[0-9]+\.[0-9]$", listing, re.MULTILINE))


def _output(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout
