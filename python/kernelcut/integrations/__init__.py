"""Plugs kernelcut into other libraries. None of them is imported until it is asked for."""

from kernelcut.integrations import transformers

__all__ = ["transformers"]
