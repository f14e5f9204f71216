"""Build options, resolved against the environment and the machine."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from . import archs, config, toolchain
from .backends import BACKENDS
from .errors import UserError, notice, unknown
from .given import Given

if TYPE_CHECKING:
    from .library import Library

_DEFAULT_ARCHS = "8.0;9.0"


@dataclass(frozen=True)
class Option:
    name: str
    help: str
    normalise: Callable[[str], str] = str
    adds: bool = False  # its values add to those of a config file, and do not replace them

    def variable(self, library: str) -> str:
        return f"{library}_{self.name}".upper()

    def text(self, flags: Mapping[str, str], library: str) -> str:
        return (flags.get(self.name) or os.environ.get(self.variable(library), "")).strip()


_SELECT = Option("select", "a selector: terms of axis=values clauses, joined by ';'", adds=True)
_CONFIG = Option("config", "a kernels.toml that holds these options, a preset's name, or none")
_BACKENDS = Option(
    "backends", f"any of {', '.join(BACKENDS)} (default: those whose compiler is found)"
)
_ARCHS = Option(
    "archs",
    "CUDA targets, spelled as in TORCH_CUDA_ARCH_LIST "
    f"(default: that variable, else the GPU present, else {_DEFAULT_ARCHS})",
)


@dataclass(frozen=True)
class Options:
    select: str = ""
    backends: tuple[str, ...] = ("cpu",)
    archs: tuple[archs.Arch, ...] = ()
    settings: Mapping[str, str] = field(default_factory=dict)  # the library's own options
    compilers: Mapping[str, toolchain.Compiler] = field(default_factory=dict)  # by backend
    file: config.Config | None = None

    def added_up(self, name: str, separator: str) -> list[Given]:
        """Each part of an option that adds: from a flag or variable, and then from the file."""
        own = Given(self.select if name == _SELECT.name else self.settings.get(name, ""))
        items = (own, *(self.file.items(name) if self.file else ()))
        return [part for item in items for part in item.split(separator)]


def options_of(library: Library) -> tuple[Option, ...]:
    return (_SELECT, _CONFIG, _BACKENDS, _ARCHS, *library.options)


def load_file(path: Path, library: Library) -> config.Config:
    return config.load(path, [option.name for option in options_of(library) if option != _CONFIG])


def resolve(flags: Mapping[str, str], library: Library, nvcc_path: str = "") -> Options:
    """A missing or empty option is read from its environment variable, and then from the file."""
    file = None
    name = _CONFIG.text(flags, library.name)
    if name.lower() not in ("", "none"):
        file = load_file(config.find(name, library.presets), library)
        if not any(file.items(option.name) for option in options_of(library)):
            notice(f"{file.path} sets no option")

    def values(option: Option) -> Sequence[Given]:
        text = option.text(flags, library.name)
        if text or option.adds or not file:
            return [Given(text)]
        return file.items(option.name) or [Given("")]

    def value(option: Option) -> str:
        given, *others = values(option)
        with given.blamed():
            if others:
                raise UserError(f"{option.name} takes one value")
            return option.normalise(given.text.strip())

    def words(option: Option) -> list[Given]:
        return [word for given in values(option) for word in given.words()]

    settings = {option.name: value(option) for option in library.options}
    compilers, usable = _toolchains(library, words(_BACKENDS), words(_ARCHS), nvcc_path)
    found = {backend: compiler for backend, compiler in compilers.items() if compiler}
    return Options(value(_SELECT), tuple(compilers), usable, settings, found, file)


def _toolchains(
    library: Library, backends: list[Given], arch_list: list[Given], nvcc_path: str
) -> tuple[dict[str, toolchain.Compiler | None], tuple[archs.Arch, ...]]:
    """The backends to build, each with its own compiler if it has one, and the CUDA archs."""
    named = {given.text.lower(): given for given in backends}
    for name, given in named.items():
        if name not in library.backends:
            raise UserError(f"{given.where}{unknown('backend', name, library.backends)}")

    compilers = {}
    usable: tuple[archs.Arch, ...] = ()
    for name in library.backends:
        if named and name not in named:
            continue
        backend = BACKENDS[name]
        compiler = backend.find(nvcc_path if name == "cuda" else "") if backend.find else None
        problem = backend.missing if backend.find and not compiler else ""
        if isinstance(compiler, toolchain.Nvcc):
            usable = _usable_archs(arch_list, compiler)
            if not usable:
                problem = f"no CUDA arch is left: set archs to {archs.OLDEST} or newer"
                if arch_list:
                    raise UserError(arch_list[0].where + problem)
        if problem and named:
            raise UserError(f"{named[name].where}backends names {name}, but {problem}")
        if not problem:
            compilers[name] = compiler
        elif backend.usual:
            notice(f"the {name} backend is left out: {problem}")
    if not compilers:
        raise UserError("no backend is left to build")
    return compilers, usable


def _usable_archs(given: list[Given], nvcc: toolchain.Nvcc) -> tuple[archs.Arch, ...]:
    entries = (
        given
        or list(Given(os.environ.get("TORCH_CUDA_ARCH_LIST", "")).words())
        or list(Given(toolchain.present_gpus() or _DEFAULT_ARCHS).words())
    )
    listed = set()
    for entry in entries:
        try:
            listed.update(archs.parse(entry.text))
        except UserError as error:
            if given:
                raise UserError(f"{entry.where}archs: {error}") from None
            notice(f"skipping an entry of TORCH_CUDA_ARCH_LIST: {error}")
    usable = []
    for arch in sorted(listed):
        if arch < archs.OLDEST:
            notice(f"skipping CUDA arch {arch}: the kernels need {archs.OLDEST} or newer")
        elif arch not in nvcc.archs:
            notice(f"skipping CUDA arch {arch}: nvcc {nvcc.version} cannot compile for it")
        else:
            usable.append(arch)
    return tuple(usable)
