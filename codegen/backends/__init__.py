"""The backends that every library can use. Each has cmake/<name>.cmake to compile its units."""

from __future__ import annotations

from . import cpu, cuda, sycl
from .backend import Backend

BACKENDS = {backend.name: backend for backend in (cpu.BACKEND, cuda.BACKEND, sycl.BACKEND)}

USUAL = (cpu.BACKEND.name, cuda.BACKEND.name)  # of a family that lists no implementations

__all__ = ["BACKENDS", "USUAL", "Backend"]
