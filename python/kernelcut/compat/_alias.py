"""Makes FlashAttention-2's and FlashAttention-3's modules give kernelcut, in this process alone."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from importlib import import_module, metadata
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

_VERSION_3 = ("kernelcut.compat._version3",)

# Each module of FlashAttention, and those whose public names it gets.
_MODULES = {
    "flash_attn": ("kernelcut.compat",),
    "flash_attn.flash_attn_interface": ("kernelcut.compat", "kernelcut.compat._forward"),
    "flash_attn.bert_padding": ("kernelcut.compat._bert_padding",),
    "flash_attn.layers": (),
    "flash_attn.layers.rotary": ("kernelcut.compat._rotary",),
    "flash_attn.ops": (),
    "flash_attn.ops.triton": (),
    "flash_attn.ops.triton.rotary": ("kernelcut.compat._rotary",),
    "flash_attn_3": (),
    "flash_attn_3.flash_attn_interface": _VERSION_3,
    "flash_attn_interface": _VERSION_3,
}

# Each package: the release whose signatures compat has, and its top-level modules.
_PACKAGES = {
    "flash_attn": ("2.8.3", ("flash_attn",)),
    "flash_attn_3": ("3.0.0", ("flash_attn_3", "flash_attn_interface")),
}


class _Distribution(metadata.Distribution):
    """Libraries look for a package's metadata before they import it."""

    def __init__(self, package: str) -> None:
        version, modules = _PACKAGES[package]
        self._files = {
            "METADATA": f"Name: {package}\nVersion: {version}\n",
            "top_level.txt": "\n".join(modules),
        }

    def read_text(self, filename: str) -> str | None:
        return self._files.get(filename)

    def locate_file(self, path: Any) -> Any:
        return Path(__file__).parent / path


class _Finder(metadata.DistributionFinder):
    def find_spec(self, fullname: str, path: object = None, target: object = None) -> None:
        """The modules are in sys.modules already."""

    def find_distributions(self, context: Any = None) -> Iterator[metadata.Distribution]:
        wanted = getattr(context, "name", None)
        for package in _PACKAGES:
            if not wanted or wanted.lower().replace("-", "_") == package:
                yield _Distribution(package)


def install_as_flash_attn() -> None:
    """From now on, ``flash_attn`` and ``flash_attn_interface`` hold kernelcut's functions.

    Call it before the libraries that use FlashAttention are imported. It writes no file, and hides
    a FlashAttention that is installed. Calling twice is harmless.
    """
    if any(isinstance(finder, _Finder) for finder in sys.meta_path):
        return
    for name in _MODULES:
        if sys.modules.get(name) is not None:
            raise RuntimeError(
                f"{name} is imported already, and its users would keep its functions; "
                "call install_as_flash_attn() before importing them"
            )
    for name, source_names in _MODULES.items():
        module = sys.modules[name] = ModuleType(name)
        module.__spec__, module.__path__ = ModuleSpec(name, None, is_package=True), []
        for source in map(import_module, source_names):
            vars(module).update({each: getattr(source, each) for each in source.__all__})
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(sys.modules[parent], child, module)
    for package, (version, _) in _PACKAGES.items():
        vars(sys.modules[package])["__version__"] = version
    sys.meta_path.insert(0, _Finder())
