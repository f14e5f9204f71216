"""Build options, resolved against the environment and the machine."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from . import archs, toolchain
from .backends import BACKENDS
from .errors import UserError, notice, unknown

if TYPE_CHECKING:
    from .library import Library

_DEFAULT_ARCHS = "8.0;9.0"


@dataclass(frozen=True)
class Option:
    name: str
    help: str
    normalise: Callable[[str], str] = str

    def variable(self, library: str) -> str:
        return f"{library}_{self.name}".upper()


CORE_OPTIONS = (
    Option("select", "a selector, such as 'q=bf16 kv=bf16,e4m3 head_dim=128'"),
    Option("backends", f"any of {', '.join(BACKENDS)} (default: those whose compiler is found)"),
    Option(
        "archs",
        "CUDA targets, spelled as in TORCH_CUDA_ARCH_LIST "
        f"(default: that variable, else the GPU present, else {_DEFAULT_ARCHS})",
    ),
)


@dataclass(frozen=True)
class Options:
    select: str = ""
    backends: tuple[str, ...] = ("cpu",)
    archs: tuple[archs.Arch, ...] = ()
    settings: Mapping[str, str] = field(default_factory=dict)  # the library's own options
    compilers: Mapping[str, toolchain.Compiler] = field(default_factory=dict)  # by backend


def resolve(given: Mapping[str, str], library: Library, nvcc_path: str = "") -> Options:
    """An option that is missing or empty is read from its environment variable."""

    def value(option: Option) -> str:
        text = given.get(option.name) or os.environ.get(option.variable(library.name), "")
        return option.normalise(text.strip())

    select, backend_list, arch_list = map(value, CORE_OPTIONS)
    settings = {option.name: value(option) for option in library.options}
    named = _words(backend_list.lower())
    for name in named:
        if name not in library.backends:
            raise unknown("backend", name, library.backends)

    backends, compilers = [], {}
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
                    raise UserError(problem)
        if problem and named:
            raise UserError(f"backends names {name}, but {problem}")
        if problem:
            notice(f"the {name} backend is left out: {problem}")
            continue
        backends.append(name)
        if compiler:
            compilers[name] = compiler
    if not backends:
        raise UserError("no backend is left to build")
    return Options(select, tuple(backends), usable, settings, compilers)


def _usable_archs(given: str, nvcc: toolchain.Nvcc) -> tuple[archs.Arch, ...]:
    entries = (
        _words(given)
        or _words(os.environ.get("TORCH_CUDA_ARCH_LIST", ""))
        or _words(toolchain.present_gpus() or _DEFAULT_ARCHS)
    )
    listed = set()
    for entry in entries:
        try:
            listed.update(archs.parse(entry))
        except UserError as error:
            if given:
                raise UserError(f"archs: {error}") from None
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


def _words(text: str) -> list[str]:
    return re.findall(r"[^\s,;\"']+", text)
