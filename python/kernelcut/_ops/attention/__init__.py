"""Dense attention: prefill and decode."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kernelcut._ops.attention import op as op
else:

    def __getattr__(name: str) -> object:
        """``op`` brings torch, so the API loads it at the first call."""
        if name != "op":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return import_module(f"{__name__}.op")
