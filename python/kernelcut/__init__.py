"""Attention kernels, compiled for the shapes that a deployment needs and no others."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kernelcut._attention import (
        fa_version_unsupported_reason,
        flash_attn_varlen_func,
        get_scheduler_metadata,
        is_fa_version_supported,
    )
    from kernelcut._errors import KernelNotBuiltError
    from kernelcut._manifest import manifest
    from kernelcut._routing import supports, use_backend

__all__ = [
    "KernelNotBuiltError",
    "fa_version_unsupported_reason",
    "flash_attn_varlen_func",
    "get_scheduler_metadata",
    "is_fa_version_supported",
    "manifest",
    "supports",
    "use_backend",
]

# Loaded on first use, so that planning needs neither torch nor the extension.
_MODULE_OF = {
    "KernelNotBuiltError": "_errors",
    "fa_version_unsupported_reason": "_attention",
    "flash_attn_varlen_func": "_attention",
    "get_scheduler_metadata": "_attention",
    "is_fa_version_supported": "_attention",
    "manifest": "_manifest",
    "supports": "_routing",
    "use_backend": "_routing",
}


def __getattr__(name: str) -> object:
    if name == "integrations":
        return import_module(f"{__name__}.{name}")
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
