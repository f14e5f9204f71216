"""Plans a build from a selection of kernels, and writes its sources. Never imports torch."""

from .archs import Arch, Archs
from .axis import Axis
from .backends import Backend
from .cost import Cost
from .declaration import load_library
from .errors import KernelNotBuiltError, UserError
from .extension import build_ext_with
from .family import Family
from .generation import SourceFile, generate
from .implementation import Implementation
from .inventory import Inventory
from .library import Library
from .rebuild import pip_command
from .recording import record_points as record
from .rules import Fold, RoundUp, Unsupported

__all__ = [
    "Arch",
    "Archs",
    "Axis",
    "Backend",
    "Cost",
    "Family",
    "Fold",
    "Implementation",
    "Inventory",
    "KernelNotBuiltError",
    "Library",
    "RoundUp",
    "SourceFile",
    "Unsupported",
    "UserError",
    "build_ext_with",
    "generate",
    "load_library",
    "pip_command",
    "record",
]
