"""The environment variables that steer routing."""

from __future__ import annotations

import os
from dataclasses import dataclass

from kernelcut._runtime.devices import BACKENDS
from kernelcut.codegen.families import words

_OFF = ("", *words.OFF)


@dataclass(frozen=True)
class Switches:
    backend: str | None = None
    disable: str = ""
    fallback: bool = False
    log: bool = False
    record: str = ""
    build: bool = False  # a miss compiles its kernel. `fallback` is for the reference.

    @classmethod
    def from_environment(cls) -> Switches:
        backend, disable, fallback, log, record = (
            os.environ.get(f"KERNELCUT_{name}", "").strip()
            for name in ("BACKEND", "DISABLE", "FALLBACK", "LOG", "RECORD")
        )
        if fallback.lower() not in (*_OFF, "reference", "build"):
            raise ValueError(
                f"KERNELCUT_FALLBACK must be reference, build or none; got {fallback!r}"
            )
        if record.lower() in words.ON:
            raise ValueError(f"KERNELCUT_RECORD must be a path, as kernels.toml is; got {record!r}")
        disable, record = ("" if text.lower() in _OFF else text for text in (disable, record))
        return cls(
            backend_name("KERNELCUT_BACKEND", backend) if backend else None,
            disable,
            fallback.lower() == "reference" or bool(record),
            log.lower() not in _OFF,
            record and os.path.abspath(os.path.expanduser(record)),
            fallback.lower() == "build",
        )


def backend_name(source: str, name: object) -> str:
    if not isinstance(name, str) or name.lower() not in BACKENDS:
        raise ValueError(f"{source} must be one of {', '.join(BACKENDS)}; got {name!r}")
    return name.lower()


def checks_enabled() -> bool:
    """Whether a GPU's metadata is read back and checked, as csrc/binding/dispatch.cpp decides."""
    return os.environ.get("KERNELCUT_CHECK", "").lower() not in _OFF
