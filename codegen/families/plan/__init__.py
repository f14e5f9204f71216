"""Plans a step: finds the pages that its sequences share."""

from .family import FAMILY

__all__ = ["FAMILY"]
