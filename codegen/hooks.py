"""What a library's own options and commands are written with."""

from .given import Given, read_text
from .plan import report
from .select import config, selector
from .select.models import load_config
from .select.selection import Judge, points_of, select

__all__ = [
    "Given",
    "Judge",
    "config",
    "load_config",
    "points_of",
    "read_text",
    "report",
    "select",
    "selector",
]
