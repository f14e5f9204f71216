"""The command that builds an install again with more kernels, for the installer that made it."""

from __future__ import annotations

import json
import re
import shlex
import site
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..compile.backends import BACKENDS
from ..select.rebuilding import options_for

_FIRST_PIP_WITH_SHORT_SETTINGS = (23, 1)


def pip_command(
    manifest: Mapping[str, Any],
    select: str,
    backend: str | None = None,
    arch: str | None = None,
) -> str:
    """A shell line that builds what a manifest holds, plus a selector, a backend and an arch.

    It spells out the built points, so it needs no model file, and no default or old exclusion
    can change its meaning. A wheel does not record its source, so ``path/to/LIBRARY`` stands in.
    """
    library = manifest["library"]
    settings = options_for(manifest, select, backend, arch)
    settings = {name: shlex.quote(text) for name, text in settings.items()}
    is_new = backend not in manifest["options"]["backends"]
    needs = BACKENDS[backend].requires if backend in BACKENDS and is_new else ()
    install = Installation.of(library)
    source = install.source or [f"path/to/{library}"]
    command = shlex.join(
        [*install.offer, *install.installer, *install.destination, *source, *needs]
    )
    if not install.takes_settings:
        variables = (f"{library.upper()}_{name.upper()}={text}" for name, text in settings.items())
        return " ".join(["env", *variables, command])
    flag = install.settings_flag
    return " ".join([command, *(f"{flag}{library}.{n}={text}" for n, text in settings.items())])


@dataclass(frozen=True)
class Installation:
    """What the installer recorded of a library."""

    by_uv: bool = False
    takes_settings: bool = True  # of pip's -C, which only scikit-build-core hands on to CMake
    origin: Mapping[str, Any] = field(default_factory=dict)
    folder: Path | None = None
    needs_generator: bool = False  # by its name alone, which no index has

    @classmethod
    def of(cls, library: str) -> Installation:
        # Imported here, as it takes longer than all else that planning needs.
        from importlib import metadata

        record = next(iter(metadata.distributions(name=library)), None)
        if record is None:
            return cls()
        builder = re.search(r"^Generator: (\S+)", record.read_text("WHEEL") or "", re.MULTILINE)
        return cls(
            (record.read_text("INSTALLER") or "").strip() == "uv",
            builder is None or builder[1] == "scikit-build-core",
            json.loads(record.read_text("direct_url.json") or "{}"),
            Path(str(record.locate_file(""))).resolve(),
            any(re.match(r"kernelcut[-_.]codegen[^@]*$", each) for each in record.requires or ()),
        )

    @property
    def offer(self) -> list[str]:
        """What goes before the installer, so that an isolated build finds the generator."""
        return [sys.executable, "-m", f"{__package__}.offer"] if self.needs_generator else []

    @property
    def installer(self) -> list[str]:
        """pip caches a wheel by its source alone, whatever the options, so the cache is off."""
        again = ["--force-reinstall", "--no-deps"]
        if self.by_uv:
            return ["uv", "pip", "install", "--python", sys.executable, *again, "--no-cache"]
        return [sys.executable, "-m", "pip", "install", *again, "--no-cache-dir"]

    @property
    def settings_flag(self) -> str:
        from importlib import metadata

        pip = None if self.by_uv else next(iter(metadata.distributions(name="pip")), None)
        release = pip and tuple(map(int, re.findall(r"[0-9]+", pip.version)))
        is_old = release and release < _FIRST_PIP_WITH_SHORT_SETTINGS
        return "--config-settings=" if is_old else "-C"

    @property
    def destination(self) -> list[str]:
        usual = [
            Path(each).resolve() for each in (*site.getsitepackages(), site.getusersitepackages())
        ]
        return [] if self.folder in (None, *usual) else ["--upgrade", "--target", str(self.folder)]

    @property
    def source(self) -> list[str]:
        """The installer's arguments for the source, or none if that is unknown."""
        url = self.origin.get("url")
        if url is None or url.endswith(".whl"):
            return []
        if vcs := self.origin.get("vcs_info"):
            url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
        if subdirectory := self.origin.get("subdirectory"):
            url += f"#subdirectory={subdirectory}"
        return ["--editable", url] if self.origin.get("dir_info", {}).get("editable") else [url]
