"""Plans a build from a selection of kernels, and writes its sources. Never imports torch."""

from .archs import Arch
from .axis import Axis
from .cost import Cost
from .errors import KernelNotBuiltError, UserError
from .family import Family, Fold, Implementation, Unsupported
from .inventory import Inventory
from .library import Library
from .rebuild import pip_command

__all__ = [
    "Arch",
    "Axis",
    "Cost",
    "Family",
    "Fold",
    "Implementation",
    "Inventory",
    "KernelNotBuiltError",
    "Library",
    "Unsupported",
    "UserError",
    "pip_command",
]
