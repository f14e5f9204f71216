"""Opens an added kernel's library, when a call first needs it."""

from __future__ import annotations

import ctypes

from kernelcut._add import cache

ENTRY_SYMBOL = "kernelcut_launcher"


class _Kernel(ctypes.Structure):
    """The start of any Table::Kernel, and all that a launch reads of one."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("launch", ctypes.c_void_p),
        ("implementation", ctypes.c_int),
    )


# By the library's name, which holds its digest. Routers have their addresses, so none is dropped.
_loaded: dict[str, _Kernel] = {}


def is_loaded(record: cache.Record) -> bool:
    return record.library in _loaded


def open_library(record: cache.Record) -> ctypes.CDLL:
    path = cache.folder() / record.library
    if record.entry["backend"] == "sycl":
        from kernelcut._runtime import sycl

        return sycl.load(path)
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:  # such as on a noexec mount, or from a machine with a newer libc
        raise RuntimeError(
            f"the added kernel {record.name} does not load: {error}. Remove it with `kernelcut "
            "remove --all`, or set KERNELCUT_CACHE to another folder"
        ) from None


def address(record: cache.Record, implementation: int) -> int:
    """Of the kernel, for the extension. The caller has checked that the library is intact."""
    if not is_loaded(record):
        launcher = open_library(record)[ENTRY_SYMBOL]
        launcher.restype = ctypes.c_void_p
        _loaded.setdefault(
            record.library, _Kernel(record.name.encode(), launcher(), implementation)
        )
    return ctypes.addressof(_loaded[record.library])
