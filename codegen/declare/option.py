"""A build option, and the values that all of them have in one build."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ..given import Given
from .archs import AnyArch
from .compiler import Compiler


@dataclass(frozen=True)
class Option:
    name: str
    help: str
    normalise: Callable[[str], str] = str
    adds: bool = False  # its values add to those of a config file, and do not replace them
    backend: str = ""  # that a build must have for any value but the default
    # Given its value in a build, what a command that adds kernels sets it to, or "" for nothing.
    kept: Callable[[str], str] = lambda _: ""

    def variable(self, library: str) -> str:
        return f"{library}_{self.name}".upper()

    def text(
        self, flags: Mapping[str, str], library: str, environment: Mapping[str, str] = os.environ
    ) -> str:
        return (flags.get(self.name) or environment.get(self.variable(library), "")).strip()


@dataclass(frozen=True)
class Setting:
    """One ``name = value`` of a file. A value that is no list counts as a list of one."""

    items: tuple[Given, ...]
    line: int


@dataclass(frozen=True)
class Config:
    path: Path
    text: str
    settings: dict[str, Setting]  # by lower-case name

    def items(self, name: str) -> tuple[Given, ...]:
        return self.settings[name].items if name in self.settings else ()


@dataclass(frozen=True)
class Options:
    select: str = ""
    backends: tuple[str, ...] = ("cpu",)
    archs: tuple[AnyArch, ...] = ()
    settings: Mapping[str, str] = field(default_factory=dict)  # the library's own options
    compilers: Mapping[str, Compiler] = field(default_factory=dict)  # by backend
    file: Config | None = None

    def added_up(self, name: str, separator: str) -> list[Given]:
        """Each part of an option that adds: from a flag or variable, and then from the file."""
        own = Given(self.select if name == "select" else self.settings.get(name, ""))
        items = (own, *(self.file.items(name) if self.file else ()))
        return [part for item in items for part in item.split(separator)]
