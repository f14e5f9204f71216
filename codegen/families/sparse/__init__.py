"""Attention over the keys that each token names, which runs on attention's wide decode kernel."""

from .family import FAMILY

__all__ = ["FAMILY"]
