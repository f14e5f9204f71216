"""The error for a call that another build would serve, under its public name."""

from kernelcut.codegen.errors import KernelNotBuiltError

KernelNotBuiltError.__module__ = "kernelcut"

__all__ = ["KernelNotBuiltError"]
