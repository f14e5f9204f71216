"""What a library's own options and commands are written with."""

from .given import Given, read_text
from .plan import report
from .select import config, selector
from .select.models import hub_id_of, load_config, model_file, read_config
from .select.selection import Judge, points_of, select

__all__ = [
    "Given",
    "Judge",
    "config",
    "hub_id_of",
    "load_config",
    "model_file",
    "points_of",
    "read_config",
    "read_text",
    "report",
    "select",
    "selector",
]
