"""Plain C++, compiled like the binding."""

from ..cost import Cost
from .backend import SCRIPTS, Backend

BACKEND = Backend("cpu", ".cpp", Cost(0.5, 80, 0.01), script=SCRIPTS / "cpu.cmake")
