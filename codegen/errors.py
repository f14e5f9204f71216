"""How the generator reports a user's mistake, and what it passed over."""

from __future__ import annotations

import difflib
import sys
from collections.abc import Collection


class UserError(ValueError):
    """A mistake in what the user gave. The message is complete without a traceback."""


class KernelNotBuiltError(RuntimeError):
    """This install lacks a kernel. ``select`` is a selector that adds it."""

    def __init__(self, message: str, select: str = "") -> None:
        super().__init__(message)
        self.select = select


def did_you_mean(given: str, choices: Collection[str]) -> str:
    nearest = difflib.get_close_matches(given.lower(), choices, n=1)
    return f" (did you mean {nearest[0]}?)" if nearest else ""


def unknown(what: str, given: str, choices: Collection[str]) -> UserError:
    hint = did_you_mean(given, choices)
    return UserError(f"unknown {what} {given!r}{hint}: choose from {', '.join(choices)}")


def notice(message: str) -> None:
    print(f"notice: {message}", file=sys.stderr)
