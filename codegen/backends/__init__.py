"""The backends. A new one is a module here, and cmake/<name>.cmake to compile its units."""

from __future__ import annotations

from . import cpu, cuda, sycl
from .backend import Backend

BACKENDS = {backend.name: backend for backend in (cpu.BACKEND, cuda.BACKEND, sycl.BACKEND)}

__all__ = ["BACKENDS", "Backend"]
