"""The build backend: that of scikit-build-core, with what depends on the build's options.

The version's local part and the requirements, of the build and at run time, all follow them.
"""

from __future__ import annotations

import fcntl
import hashlib
import json
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stderr, suppress
from io import StringIO
from pathlib import Path
from typing import Any

from scikit_build_core import build

from codegen import UserError
from codegen.compile.backends import BACKENDS, cuda_toolkit
from codegen.families import LIBRARY
from codegen.families._sources.model_files import packages_to_read
from codegen.given import Given
from codegen.plan import report
from codegen.plan.planning import make_plan
from codegen.select import config
from codegen.select.options import load_file, options_of, resolve

RELEASE = "0.1.0"

# The release that CI builds with. Its PTX also suits every driver for CUDA 13.
_PYPI_NVCC = f"{cuda_toolkit.PYPI_TOOLKIT}=={cuda_toolkit.PYPI_TOOLKIT_MAJOR}.0.*"

# scikit-build-core keeps the installer's settings from a metadata hook, so they are noted here.
_flags: dict[str, str] = {}
_is_sdist = False


def __getattr__(name: str) -> Callable[..., Any]:
    """The hooks that take a folder to write to, and have no definition here."""
    hook = getattr(build, name)
    if not name.startswith(("build_", "prepare_metadata_")):
        return hook  # type: ignore[no-any-return]

    def noting(folder: str, config_settings: Any = None, *rest: Any, **named: Any) -> Any:
        _note(config_settings)
        with _alone_in_build_folder(config_settings or {}):
            return hook(folder, config_settings, *rest, **named)

    return noting


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:
    _note(config_settings)
    return [*build.get_requires_for_build_wheel(config_settings), *_requirements()]


def get_requires_for_build_editable(config_settings: Any = None) -> list[str]:
    _note(config_settings)
    return [*build.get_requires_for_build_editable(config_settings), *_requirements()]


def build_state(state: str) -> None:
    global _is_sdist
    _is_sdist = state == "sdist"


def dynamic_metadata(settings: object, project: Mapping[str, object]) -> dict[str, object]:
    """The version, and what the backends of this build need at run time."""
    version, needs = RELEASE, []
    if not _is_sdist:
        with suppress(UserError, OSError), redirect_stderr(StringIO()):  # the build reports all
            options = resolve(_flags, LIBRARY)
            needs = [need for name in options.backends for need in BACKENDS[name].requires]
            version += f"+{_local_version(report.contents(make_plan(LIBRARY, options)))}"
    return {"version": version, "dependencies": needs}


def _local_version(contents: Mapping[str, Any]) -> str:
    """Such as ``cpu.sm90.k1a2b3c4d``: the implementations, and a digest of their kernels."""
    kernels = [*contents["kernels"], *contents["always"]]
    built = [
        sorted(kernel["name"] for kernel in kernels),
        contents["targets"],
        contents["selector"],
    ]
    digest = hashlib.sha256(json.dumps(built).encode()).hexdigest()
    implementations = sorted({kernel["implementation"] for kernel in kernels})
    return ".".join([*implementations, f"k{digest[:8]}"])  # digits alone would lose leading zeros


def _note(config_settings: Mapping[str, object] | None) -> None:
    for key, value in (config_settings or {}).items():
        name = key.removeprefix("skbuild.").lower()
        _flags[name.removeprefix("kernelcut.").removeprefix("cmake.define.kernelcut_")] = str(value)


def _requirements() -> list[str]:
    return [*_missing_compilers(), *_model_fetchers()]


def _model_fetchers() -> list[str]:
    """These take seconds to install, so only a model that needs one asks for it."""
    packages: list[str] = []
    with suppress(UserError, OSError), redirect_stderr(StringIO()):  # the build reports all
        for each in (Given(_own_text("model")), *_file_items("model")):
            packages += (name for model in each.split(",") for name in packages_to_read(model))
    return sorted(set(packages))


def _missing_compilers() -> list[str]:
    """PyPI's nvcc, for a build that needs one, finds none, and could run what that one compiles."""
    with suppress(UserError, OSError), redirect_stderr(StringIO()):  # the build reports all
        backends, archs = _setting("backends"), _setting("archs")
        if backends or archs:
            is_wanted = "cuda" in backends.lower() or not backends
        else:
            major = str(cuda_toolkit.PYPI_TOOLKIT_MAJOR)
            is_wanted = cuda_toolkit.has_gpu() and not cuda_toolkit.driver_problem(major)
        if is_wanted and not cuda_toolkit.find_nvcc():
            return [_PYPI_NVCC]
    return []


def _setting(name: str) -> str:
    """An option's text, which is needed before the options can be resolved."""
    return _own_text(name) or ",".join(given.text for given in _file_items(name))


def _own_text(name: str) -> str:
    (option,) = (option for option in options_of(LIBRARY) if option.name == name)
    return option.text(_flags, LIBRARY.name)


def _file_items(name: str) -> tuple[Given, ...]:
    file = _own_text("config")
    if file.lower() in ("", "none"):
        return ()
    return load_file(config.find(file, LIBRARY.presets), LIBRARY).items(name)


@contextmanager
def _alone_in_build_folder(settings: Mapping[str, str]) -> Iterator[None]:
    """Two builds in one kept folder would install each other's kernels, so they take turns."""
    kept = settings.get("build-dir") or settings.get("skbuild.build-dir")
    kept = kept or os.environ.get("SKBUILD_BUILD_DIR")
    if not kept:
        yield
        return
    fixed, placeholder, _ = kept.partition("{")
    folder = Path(os.path.dirname(fixed) if placeholder else fixed)
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / ".kernelcut.lock").open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            print(f"Waiting for another build in {folder.absolute()}", file=sys.stderr, flush=True)
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield
