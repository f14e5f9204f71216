"""Attention, declared as one kernel family."""

from .axes import OPS, Point, make_point
from .dtypes import DTYPES, dtype_name
from .family import FAMILY

__all__ = ["DTYPES", "FAMILY", "OPS", "Point", "dtype_name", "make_point"]
