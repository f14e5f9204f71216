"""This machine's CUDA toolkit, its driver and its GPUs."""

from __future__ import annotations

import ctypes
import glob
import os
import re
import shutil
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from ...declare.archs import Arch
from ...declare.compiler import Compiler
from ...errors import UserError
from ..toolchain import output_of

OLDEST_NVCC = (12, 4)
# PyPI has no nvcc before CUDA 13.
PYPI_TOOLKIT = "cuda-toolkit[nvcc,cudart,cccl,crt,nvvm]"
PYPI_TOOLKIT_MAJOR = 13

# Where installers put a toolkit. None of them adds it to PATH.
_USUAL_HOMES = ("/usr/local/cuda", "/opt/cuda", "/usr/local/cuda-*")
_DRIVER_LIBRARY = "libcuda.so.1"


@dataclass(frozen=True)
class Nvcc(Compiler):
    archs: frozenset[Arch]

    @property
    def release(self) -> tuple[int, ...]:
        return _numbers(self.version)[:2]


def find_nvcc(given: str = "") -> Nvcc | None:
    """Raises if the one that comes first is too old: another would be a surprise."""
    if named := given or os.environ.get("CUDACXX"):
        path = shutil.which(named)
        if path is None:
            raise UserError(f"the CUDA compiler {named!r} (CUDACXX) is not a program")
    elif (path := next(_nvcc_paths(), None)) is None:
        return None
    version = _nvcc_version(path)
    if not version:
        raise UserError(f"{path} does not answer --version as nvcc does")
    if _numbers(version) < OLDEST_NVCC:
        newer = (other for other in _nvcc_paths() if _numbers(_nvcc_version(other)) >= OLDEST_NVCC)
        raise UserError(
            f"{path} is nvcc {version}, and the oldest that builds the kernels is "
            f"{'.'.join(map(str, OLDEST_NVCC))}: set CUDACXX to {next(newer, 'a newer one')}"
        )
    # nvcc lists none where it cannot write a temporary file, but its help names them too.
    listing = output_of(path, "--list-gpu-arch") or output_of(path, "--help")
    listed = re.findall(r"compute_([0-9]+)([0-9])", listing)
    return Nvcc(path, "NVIDIA", version, frozenset(Arch(int(a), int(b)) for a, b in listed))


def _nvcc_paths() -> Iterator[str]:
    """Every nvcc of this machine, from the most deliberate choice to the least."""
    homes = filter(None, map(os.environ.get, ("CUDA_HOME", "CUDA_PATH")))
    places = [*(f"{home}/bin/nvcc" for home in homes), "nvcc"]
    for pattern in (*_python_homes(), *_USUAL_HOMES):
        places += sorted(glob.glob(f"{pattern}/bin/nvcc"), key=_numbers, reverse=True)
    return filter(None, map(shutil.which, places))


def _python_homes() -> list[str]:
    """Patterns for PyPI's toolkit. An isolated build has the user's packages off its sys.path."""
    folders = [glob.escape(each) for each in (*sys.path, sysconfig.get_path("purelib")) if each]
    if active := os.environ.get("VIRTUAL_ENV"):
        folders.append(f"{glob.escape(active)}/lib/python*/site-packages")
    return [f"{folder}/nvidia/cu[0-9]*" for folder in folders]


def _nvcc_version(path: str) -> str:
    match = re.search(r"V([0-9.]+)", output_of(path, "--version"))
    return match[1] if match else ""


def _numbers(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"[0-9]+", text)))


def driver_release() -> tuple[int, ...] | None:
    """The newest CUDA that this machine's driver runs, or None if it has no driver."""
    version = ctypes.c_int()
    with suppress(OSError):
        ctypes.CDLL(_DRIVER_LIBRARY).cuDriverGetVersion(ctypes.byref(version))
    if version.value:
        return version.value // 1000, version.value % 1000 // 10
    report = output_of("nvidia-smi") if shutil.which("nvidia-smi") else ""
    match = re.search(r"CUDA (?:UMD )?Version *: *([0-9.]+)", report)
    return _numbers(match[1]) if match else None


def driver_problem(nvcc_version: str) -> str | None:
    """Why this machine's driver cannot run what an nvcc compiled, with the remedy."""
    driver, (major, *_) = driver_release(), _numbers(nvcc_version)
    if driver is None or driver[0] >= major:
        return None
    return (
        f"kernels from CUDA {major} do not run on this machine's driver, which stops at CUDA "
        f"{'.'.join(map(str, driver))}: update the driver, or build with CUDACXX set to an older "
        f"nvcc ({'.'.join(map(str, OLDEST_NVCC))} or later, such as conda-forge's cuda-nvcc)"
    )


def present_gpus() -> str:
    """The compute capabilities of this machine's GPUs, as an arch list."""
    if not shutil.which("nvidia-smi"):
        return ""
    listing = output_of("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")
    return ";".join(re.findall(r"^[0-9]+\.[0-9]$", listing, re.MULTILINE))


def has_gpu() -> bool:
    """An old driver does not tell its GPUs' archs."""
    listing = output_of("nvidia-smi", "--list-gpus") if shutil.which("nvidia-smi") else ""
    return listing.startswith("GPU ") or bool(present_gpus())
