"""Plans a build from a selection of kernels, and writes its sources. Never imports torch."""

from .compile.extension import build_ext_with
from .declare.arch_scheme import Archs
from .declare.archs import Arch
from .declare.attributes import Feature
from .declare.axis import Axis, Context, Enum, Settings, camel
from .declare.backend import Backend
from .declare.cost import Cost
from .declare.family import Family, Kernel, Source
from .declare.implementation import Implementation
from .declare.library import Command, Library
from .declare.loading import load_library
from .declare.option import Option, Options
from .declare.rules import Fold, Limit, NotSelected, P, RoundUp, Rule, Unsupported
from .declare.term import Term
from .declare.tuning import Tuning
from .emit.generation import SourceFile, generate
from .errors import KernelNotBuiltError, UserError, notice, unknown
from .install.contents import Added, Contents
from .install.installed import Installed
from .install.inventory import Inventory
from .install.rebuild import pip_command
from .select.recording import record_points as record

__all__ = [
    "Added",
    "Arch",
    "Archs",
    "Axis",
    "Backend",
    "Command",
    "Contents",
    "Context",
    "Cost",
    "Enum",
    "Family",
    "Feature",
    "Fold",
    "Implementation",
    "Installed",
    "Inventory",
    "Kernel",
    "KernelNotBuiltError",
    "Library",
    "Limit",
    "NotSelected",
    "Option",
    "Options",
    "P",
    "RoundUp",
    "Rule",
    "Settings",
    "Source",
    "SourceFile",
    "Term",
    "Tuning",
    "Unsupported",
    "UserError",
    "build_ext_with",
    "camel",
    "generate",
    "load_library",
    "notice",
    "pip_command",
    "record",
    "unknown",
]
