"""Starts the SYCL runtime, and says what to install where it cannot start."""

from __future__ import annotations

import ctypes
from contextlib import suppress
from functools import cache
from importlib import import_module, metadata
from types import ModuleType

from kernelcut.codegen.backends.sycl import INSTALL, TBB

_NO_RUNTIME = (
    "this install of kernelcut has SYCL kernels, but their runtime did not load ({error}). Put the "
    f"compiler that built it back (`{INSTALL}`), run `pip install intel-sycl-rt` for that "
    "compiler's version, or rebuild kernelcut without the sycl backend"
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


def import_extension() -> ModuleType:
    try:
        return import_module("kernelcut._C")
    except ImportError as error:
        if "libsycl" not in str(error):
            raise
        raise ImportError(_NO_RUNTIME.format(error=error)) from None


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
    has_tbb = _load_tbb()
    find = ctypes.CDLL(import_extension().__file__).kernelcut_sycl_cpu_device
    find.restype = ctypes.c_char_p
    name: bytes | None = find()
    if name is None:
        raise RuntimeError(_NO_DEVICE if has_tbb else _NO_TBB)
    return name.decode().strip()


def devices() -> list[str]:
    """The names of the devices that a build with SYCL can use."""
    import torch

    names = [torch.xpu.get_device_name(index) for index in range(torch.xpu.device_count())]
    with suppress(RuntimeError):
        names.append(cpu_device())
    return names


def problem() -> str | None:
    """What keeps a build with SYCL from running its kernels anywhere, and the remedy."""
    try:
        if not devices():
            cpu_device()
    except (ImportError, RuntimeError) as error:
        return str(error)
    return None
