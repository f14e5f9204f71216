"""Reaches the C++ tables of a loaded extension, through what added.cpp.j2 exports."""

from __future__ import annotations

import ctypes
import itertools
import threading
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

from ..declare.library import Library
from ..errors import UserError
from .inventory import Built

ENTRY_SYMBOL = "added_launcher"  # of each added kernel's library

_Key = ctypes.POINTER(ctypes.c_int)
_MissHook = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_int, _Key)
_hooks: list[object] = []  # which C++ may call for as long as the process lives


class Tables:
    def __init__(self, library: Library, extension: Path) -> None:
        self._library, self._path = library, extension

    def add(self, kernel: Built, holder: ctypes.CDLL) -> int:
        """Gives the address of its ``Table::Kernel``, which stays valid."""
        launcher, add = holder[ENTRY_SYMBOL], self._function("add_kernel")
        launcher.restype = add.restype = ctypes.c_void_p
        implementation = self._library.implementation_names.index(kernel.implementation.name)
        key = (implementation, *kernel.family.encode(kernel.point))
        address: int = add(
            self._library.families.index(kernel.family),
            (ctypes.c_int * len(key))(*key),
            kernel.variant.encode(),
            kernel.name.encode(),
            ctypes.c_void_p(launcher()),
        )
        return address

    def on_miss(self, serve: Callable[[Any, str], None]) -> None:
        """``require`` then calls it with a point and an implementation, and throws its error."""
        last = threading.local()  # C++ reads the message after the hook has returned

        def hook(family: int, key: Any) -> int:
            message = ""
            try:
                point = self._library.families[family].decode(key[at] for at in itertools.count(1))
                serve(point, self._library.implementation_names[key[0]])
            except BaseException as error:  # none can pass through C++
                message = str(error) or f"adding the kernel was stopped by {type(error).__name__}"
            last.message = ctypes.create_string_buffer(message.encode(errors="replace"))
            return ctypes.addressof(last.message)

        _hooks.append(_MissHook(hook))
        self._function("on_miss")(_hooks[-1])

    @cached_property
    def _extension(self) -> ctypes.CDLL:
        return ctypes.CDLL(str(self._path))

    def _function(self, name: str) -> Any:
        symbol = f"{self._library.name}_{name}"
        try:
            return self._extension[symbol]
        except AttributeError:
            raise UserError(
                f"{self._path} does not export {symbol}: build it with INSTALL_SOURCES in CMake, "
                "or install_sources in setuptools"
            ) from None
