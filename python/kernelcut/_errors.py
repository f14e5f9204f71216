"""The error for a call that another build would serve."""

from __future__ import annotations


class KernelNotBuiltError(RuntimeError):
    """This install lacks a kernel. ``select`` is a selector that adds it."""

    __module__ = "kernelcut"

    def __init__(self, message: str, select: str = "") -> None:
        super().__init__(message)
        self.select = select
