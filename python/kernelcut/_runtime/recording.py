"""``KERNELCUT_RECORD``: adds the kernels that a workload uses to a ``kernels.toml``."""

from __future__ import annotations

from kernelcut.codegen.families import LIBRARY
from kernelcut.codegen.select import recording


def record(path: str, selector: str, backend: str, arch: str | None) -> None:
    recording.record(LIBRARY, path, selector, backend, arch)
