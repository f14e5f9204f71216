"""pip's build backend: that of scikit-build-core, with a dependency that follows the options."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import redirect_stderr, suppress
from io import StringIO
from typing import Any

from scikit_build_core import build

from codegen import UserError
from codegen.backends import BACKENDS
from codegen.families import LIBRARY
from codegen.options import resolve

_flags: dict[str, str] = {}


def __getattr__(name: str) -> Callable[..., Any]:
    """scikit-build-core keeps pip's settings from a metadata hook, so they are noted on the way."""
    hook = getattr(build, name)
    if not name.startswith(("build_", "prepare_metadata_")):
        return hook  # type: ignore[no-any-return]

    def noting(folder: str, config_settings: Any = None, *rest: Any, **named: Any) -> Any:
        for key, value in (config_settings or {}).items():
            _flags[key.removeprefix("kernelcut.")] = str(value)
        return hook(folder, config_settings, *rest, **named)

    return noting


def dynamic_metadata(settings: object, project: Mapping[str, object]) -> dict[str, list[str]]:
    """Adds what the backends of this build need at run time."""
    backends: tuple[str, ...] = ()
    with suppress(UserError), redirect_stderr(StringIO()):  # the build reports both
        backends = resolve(_flags, LIBRARY).backends
    return {"dependencies": [need for name in backends for need in BACKENDS[name].requires]}
