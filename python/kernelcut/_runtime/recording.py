"""``KERNELCUT_RECORD``: adds the kernels that a workload uses to a ``kernels.toml``."""

from __future__ import annotations

from kernelcut.codegen import recording
from kernelcut.codegen.families import LIBRARY


def record(path: str, selector: str, backend: str, arch: str | None) -> None:
    recording.record(LIBRARY, path, selector, backend, arch)
