"""The pip command that adds kernels to an install."""

from __future__ import annotations

import json
import shlex
import site
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .backends import BACKENDS


def pip_command(
    manifest: Mapping[str, Any],
    select: str,
    backend: str | None = None,
    arch: str | None = None,
    library: str = "kernelcut",
) -> str:
    """A shell line that builds what a manifest holds, plus a selector, a backend and an arch.

    It spells out the built points, so it needs no model file, and no default or old exclusion
    can change its meaning.
    """
    options = manifest["options"]
    settings = {
        "select": _joined("; ", manifest["selector"], select),
        "backends": _joined(",", *options["backends"], backend),
        "archs": _joined(";", *options["archs"], arch),
        # These may still be set in the shell, and would forbid or exclude the new kernel.
        "config": "none" if options.get("config") else "",
        "fp8": "auto" if options.get("fp8") == "off" else "",
    }
    # pip caches a wheel by its source alone, whatever the options.
    pip = [sys.executable, "-m", "pip", "install", "--force-reinstall", "--no-deps"]
    flags = [f"-C{library}.{name}={shlex.quote(text)}" for name, text in settings.items() if text]
    needs = BACKENDS[backend].requires if backend and backend not in options["backends"] else ()
    return " ".join([shlex.join([*pip, "--no-cache-dir", *_as_installed(library), *needs]), *flags])


def _joined(separator: str, *parts: str | None) -> str:
    return separator.join(dict.fromkeys(filter(None, parts)))


def _as_installed(library: str) -> list[str]:
    """pip's arguments for the source and the destination of this install."""
    # Imported here, as it takes longer than all else that planning needs.
    from importlib import metadata

    installed = next(iter(metadata.distributions(name=library)), None)
    if installed is None:
        return ["."]
    origin = json.loads(installed.read_text("direct_url.json") or "{}")
    folder = Path(str(installed.locate_file(""))).resolve()
    usual = [Path(path).resolve() for path in (*site.getsitepackages(), site.getusersitepackages())]
    destination = [] if folder in usual else ["--upgrade", "--target", str(folder)]
    return [*destination, *_source(origin)]


def _source(origin: Mapping[str, Any]) -> list[str]:
    url = origin.get("url")
    if url is None or url.endswith(".whl"):
        return ["."]  # a wheel does not record its source, so this must run in a checkout
    if vcs := origin.get("vcs_info"):
        return [f"{vcs['vcs']}+{url}@{vcs['commit_id']}"]
    return ["--editable", url] if origin.get("dir_info", {}).get("editable") else [url]
