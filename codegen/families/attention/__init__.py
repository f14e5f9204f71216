"""Attention, declared as one kernel family."""

from ..dtypes import DTYPES, dtype_name
from .axes import OPS, Point, make_point
from .family import FAMILY

__all__ = ["DTYPES", "FAMILY", "OPS", "Point", "dtype_name", "make_point"]
