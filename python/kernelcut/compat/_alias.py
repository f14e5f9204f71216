"""Makes ``import flash_attn`` give kernelcut, in this process alone."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from importlib import import_module, metadata
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

_NAME = "flash_attn"
_VERSION = "2.8.3"  # the release whose signatures compat has

# Each module of FlashAttention, and the one whose public names it gets.
_MODULES = {
    _NAME: "kernelcut.compat",
    f"{_NAME}.flash_attn_interface": "kernelcut.compat",
    f"{_NAME}.bert_padding": "kernelcut.compat._bert_padding",
    f"{_NAME}.layers": None,
    f"{_NAME}.layers.rotary": "kernelcut.compat._rotary",
    f"{_NAME}.ops": None,
    f"{_NAME}.ops.triton": None,
    f"{_NAME}.ops.triton.rotary": "kernelcut.compat._rotary",
}


class _Distribution(metadata.Distribution):
    """Libraries look for the package's metadata before they import it."""

    def read_text(self, filename: str) -> str | None:
        files = {"METADATA": f"Name: {_NAME}\nVersion: {_VERSION}\n", "top_level.txt": _NAME}
        return files.get(filename)

    def locate_file(self, path: Any) -> Any:
        return Path(__file__).parent / path


class _Finder(metadata.DistributionFinder):
    def find_spec(self, fullname: str, path: object = None, target: object = None) -> None:
        """The modules are in sys.modules already."""

    def find_distributions(self, context: Any = None) -> Iterator[metadata.Distribution]:
        wanted = getattr(context, "name", None) or _NAME
        if wanted.lower().replace("-", "_") == _NAME:
            yield _Distribution()


def install_as_flash_attn() -> None:
    """From now on, ``import flash_attn`` gives kernelcut's functions. Calling twice is harmless.

    Call it before the libraries that use FlashAttention are imported. It writes no file, and hides
    a FlashAttention that is installed.
    """
    if any(isinstance(finder, _Finder) for finder in sys.meta_path):
        return
    if sys.modules.get(_NAME) is not None:
        raise RuntimeError(
            f"{_NAME} is imported already, and its users would keep its functions; "
            "call install_as_flash_attn() before importing them"
        )
    for name, source_name in _MODULES.items():
        module = sys.modules[name] = ModuleType(name)
        module.__spec__, module.__path__ = ModuleSpec(name, None, is_package=True), []
        if source_name:
            source = import_module(source_name)
            vars(module).update({each: getattr(source, each) for each in source.__all__})
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(sys.modules[parent], child, module)
    vars(sys.modules[_NAME])["__version__"] = _VERSION
    sys.meta_path.insert(0, _Finder())
