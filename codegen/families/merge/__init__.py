"""Merges attention states by their log-sum-exps."""

from .family import FAMILY

__all__ = ["FAMILY"]
