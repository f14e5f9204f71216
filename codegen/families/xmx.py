"""The ``xmx`` build option, which adds SYCL kernels on the matrix engine of Intel's GPUs."""

from __future__ import annotations

from .. import Option, Settings, unknown
from . import words


def _mode(text: str) -> str:
    if text.lower() not in ("", *words.ON, *words.OFF):
        raise unknown("xmx mode", text, ("on", "off"))
    return "on" if text.lower() in words.ON else "off"


OPTION = Option(
    "xmx",
    "on adds SYCL kernels for the matrix engine, which no GPU has run yet (default: off)",
    _mode,
    backend="sycl",
    kept=lambda mode: "on" if mode == "on" else "",
)


def adds_xmx(settings: Settings) -> bool:
    return settings.get("xmx") == "on"
