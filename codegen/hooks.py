"""What a library's own options and commands are written with."""

from .given import Given, read_text
from .install.commands import add_add_arguments, add_remove_arguments, run_add, run_remove
from .plan import report
from .select import config, selector
from .select.models import hub_id_of, load_config, model_file, read_config
from .select.selection import Judge, points_of, select

__all__ = [
    "Given",
    "Judge",
    "add_add_arguments",
    "add_remove_arguments",
    "config",
    "hub_id_of",
    "load_config",
    "model_file",
    "points_of",
    "read_config",
    "read_text",
    "report",
    "run_add",
    "run_remove",
    "select",
    "selector",
]
