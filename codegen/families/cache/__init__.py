"""Writes new K and V to a paged cache."""

from .family import FAMILY

__all__ = ["FAMILY"]
