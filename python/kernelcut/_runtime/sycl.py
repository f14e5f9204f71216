"""Starts the SYCL runtime, and says what to install where it cannot start."""

from __future__ import annotations

import ctypes
import re
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

from kernelcut.codegen.compile.backends.sycl import INSTALL, TBB

LIBRARY = "libkernelcut_sycl.so"

_RUNTIME = re.compile(rb"libsycl\.so\.(\d+)")
_YEAR_LESS_ABI = 2017  # libsycl.so.8 came with oneAPI 2025, and libsycl.so.9 with 2026

_OTHERS_WORK = "The other backends work as they are"
_CLASH = (
    "kernelcut's SYCL kernels need {ours}, but {holder} has loaded {theirs}, and {why}. Build "
    "kernelcut again with the icpx of Intel's oneAPI DPC++ {wanted} first on PATH, or use a "
    f"{{other}} that was built with oneAPI {{built}}. {_OTHERS_WORK}"
)
_NO_RUNTIME = (
    "kernelcut's SYCL kernels need {ours}, but their runtime did not load ({error}). Put the "
    f"compiler that built them back (`{INSTALL}`), or run "
    f"`pip install intel-sycl-rt=={{built}}.*`. {_OTHERS_WORK}"
)
_NO_TBB = (
    "SYCL finds no CPU device. Intel's OpenCL CPU runtime needs a TBB that loads beside torch: "
    f"run `pip install '{TBB}'`"
)
_NO_DEVICE = (
    "SYCL finds no CPU device. Install Intel's OpenCL CPU runtime, intel-opencl-rt, which comes "
    f"with `{INSTALL}`. If it is installed, check that ONEAPI_DEVICE_SELECTOR does not hide it, "
    "and set OCL_ICD_VENDORS to DIR/etc/OpenCL/vendors"
)


def load(path: Path) -> ctypes.CDLL:
    """Opens a library of SYCL kernels. Raises RuntimeError, having loaded nothing, if its runtime
    is missing or is not the one that the process has."""
    import torch  # a build for XPU brings its runtime, which must be the first

    abi = _needed_abi(path)
    built = _compiler_release(abi)
    ours = f"libsycl.so.{abi} (oneAPI {built})"
    # A release such as 2026.0 is "20260000".
    stated = re.match(r"(\d{4})(\d\d)", getattr(torch.version, "xpu", None) or "")
    of_torch = stated and f"{stated[1]}.{int(stated[2])}"

    def clash(loaded_abi: int, file: str, why: str) -> RuntimeError:
        wanted = of_torch or loaded_abi + _YEAR_LESS_ABI
        return RuntimeError(
            _CLASH.format(
                ours=ours,
                holder=f"torch {torch.__version__}" if of_torch else "this process",
                theirs=f"libsycl.so.{loaded_abi} (oneAPI {wanted}, at {file})",
                why=why,
                wanted=wanted,
                other="torch" if of_torch else "version of that package",
                built=built,
            )
        )

    loaded = _loaded_runtimes()
    for loaded_abi, file in loaded.items():
        if loaded_abi != abi:
            raise clash(loaded_abi, file, "the two cannot share a process")
        if of_torch and _numbers(of_torch) < _numbers(built):
            raise clash(abi, file, "a runtime runs no newer compiler's kernels")
    try:
        return _opened(path)
    except OSError as error:
        if loaded:
            raise clash(abi, loaded[abi], f"the kernels do not load on it ({error})") from None
        raise RuntimeError(_NO_RUNTIME.format(ours=ours, error=error, built=built)) from None


@cache
def _opened(path: Path) -> ctypes.CDLL:
    return ctypes.CDLL(str(path))


@cache
def _needed_abi(path: Path) -> int:
    """The number in the name of the runtime that a library was linked to."""
    needed = _RUNTIME.search(path.read_bytes()) if path.is_file() else None
    if needed is None:
        raise RuntimeError(f"{path} is missing or damaged: install kernelcut again")
    return int(needed[1])


def _loaded_runtimes() -> dict[int, str]:
    """The file of each SYCL runtime in this process, by its ABI."""
    lines = Path("/proc/self/maps").read_bytes().splitlines()
    files = {line.split(maxsplit=5)[-1] for line in lines if b"libsycl" in line}
    named = ((_RUNTIME.match(file.rpartition(b"/")[2]), file) for file in files)
    return {int(name[1]): file.decode(errors="replace") for name, file in named if name}


def _compiler_release(abi: int) -> str:
    """Such as 2025.3. Just the year, for kernels that another compiler added to the install."""
    from kernelcut._runtime.manifest import inventory

    year = str(abi + _YEAR_LESS_ABI)
    release = re.search(rf"{year}\.\d+", inventory().manifest["compilers"].get("sycl", ""))
    return release[0] if release else year


def _numbers(release: str) -> list[int]:
    return [int(number) for number in release.split(".")]


def library() -> ctypes.CDLL:
    """The SYCL kernels that were built with the extension, or else any that was added."""
    from kernelcut import _C
    from kernelcut._runtime.manifest import INSTALLED, inventory

    path = Path(_C.__file__).parent / LIBRARY
    for name, record in () if path.exists() else inventory().added.items():
        if record.entry["backend"] == "sycl" and INSTALLED.admit(name):
            return INSTALLED.open(record)
    return load(path)


def _load_tbb() -> bool:
    """conda-forge's TBB needs a newer libstdc++ than the one that torch has loaded. PyPI's does
    not, and stands in for it once loaded."""
    with suppress(metadata.PackageNotFoundError):
        for file in metadata.files("tbb") or ():
            if file.name == "libtbb.so.12":
                return bool(ctypes.CDLL(str(file.locate())))
    return False


@cache
def cpu_device() -> str:
    """The name of the device that runs CPU tensors. Raises RuntimeError if there is none."""
    find = library().kernelcut_sycl_cpu_device
    has_tbb = _load_tbb()
    find.restype = ctypes.c_char_p
    name: bytes | None = find()
    if name is None:
        raise RuntimeError(_NO_DEVICE if has_tbb else _NO_TBB)
    return name.decode().strip()


def start(on_xpu: bool) -> None:
    """Raises RuntimeError if the kernels cannot run on an XPU, or else on the CPU device."""
    library()
    if not on_xpu:
        cpu_device()


def has_matrix_engine(index: int | None) -> bool:
    """Whether an XPU has one. None is the current one."""
    import torch

    if not torch.xpu.is_available():
        return False
    return bool(torch.xpu.get_device_properties(index).has_subgroup_matrix_multiply_accumulate)


def devices() -> list[str]:
    """The names of the devices that a build with SYCL can use."""
    import torch

    names = [torch.xpu.get_device_name(index) for index in range(torch.xpu.device_count())]
    with suppress(RuntimeError):
        names.append(cpu_device())
    return names


def problem() -> str | None:
    """What keeps a build with SYCL from running its kernels anywhere, and the remedy."""
    import torch

    try:
        start(on_xpu=torch.xpu.is_available())
    except RuntimeError as error:
        return str(error)
    return None
