"""The backends that every library can use. Each has cmake/<name>.cmake to compile its units."""

from ...declare.backend import BACKENDS
from . import cpu, cuda, sycl

BACKENDS.update({backend.name: backend for backend in (cpu.BACKEND, cuda.BACKEND, sycl.BACKEND)})

__all__ = ["BACKENDS"]
