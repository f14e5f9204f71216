"""Plans a build from a selection of kernels, and writes its sources. Never imports torch."""

from .errors import UserError
from .rebuild import pip_command

__all__ = ["UserError", "pip_command"]
