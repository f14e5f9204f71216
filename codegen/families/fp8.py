"""The ``fp8`` build option, and the rules by which it leaves points out."""

from __future__ import annotations

from typing import Any

from .. import NotSelected, Option, Settings, Term, unknown
from . import words
from .dtypes import FP8

_MODES = {
    "auto": ("auto", ""),
    "on": words.ON,
    "off": words.OFF,
}


def _mode(text: str) -> str:
    for mode, spellings in _MODES.items():
        if text.lower() in spellings:
            return mode
    raise unknown("fp8 mode", text, _MODES)


OPTION = Option(
    "fp8",
    "on adds FP8 to defaults, wildcards and models, and off forbids it "
    "(default: auto, only where a selector names it)",
    _mode,
    kept=lambda mode: "auto" if mode == "off" else "",  # off would forbid a new FP8 kernel
)


def adds_fp8(settings: Settings) -> bool:
    return settings.get("fp8") == "on"


def _fp8_dtypes(point: Any) -> set[str]:
    return {point.q, point.kv, point.o}.intersection(FP8)


def _has_unnamed_fp8(point: Any, term: Term, settings: Settings) -> bool:
    return not adds_fp8(settings) and bool(_fp8_dtypes(point).difference(*term.named.values()))


FP8_OFF: NotSelected[Any] = NotSelected(
    "fp8-off",
    "fp8=off forbids FP8 kernels",
    lambda point, _, settings: settings.get("fp8") == "off" and bool(_fp8_dtypes(point)),
)

FP8_NOT_REQUESTED: NotSelected[Any] = NotSelected(
    "fp8-not-requested",
    "a wildcard takes an FP8 dtype only with fp8=on, or where its term names that dtype",
    _has_unnamed_fp8,
)
