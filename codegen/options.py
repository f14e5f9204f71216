"""Build options, resolved against the environment and the machine."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from . import archs, toolchain
from .errors import UserError, notice, unknown

BACKENDS = ("cpu", "cuda")
_DEFAULT_ARCHS = "8.0;9.0"


@dataclass(frozen=True)
class Option:
    name: str
    help: str
    normalise: Callable[[str], str] = str

    @property
    def variable(self) -> str:
        return f"KERNELCUT_{self.name.upper()}"


CORE_OPTIONS = (
    Option("select", "a selector, such as 'q=bf16 kv=bf16,e4m3 head_dim=128'"),
    Option("backends", "any of cpu and cuda (default: cpu, and cuda where nvcc is found)"),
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
    settings: Mapping[str, str] = field(default_factory=dict)  # the family's own options
    nvcc: toolchain.Nvcc | None = None


def resolve(given: Mapping[str, str], own: Sequence[Option], nvcc_path: str = "") -> Options:
    """An option that is missing or empty is read from its environment variable."""

    def value(option: Option) -> str:
        text = given.get(option.name) or os.environ.get(option.variable, "")
        return option.normalise(text.strip())

    select, backend_list, arch_list = map(value, CORE_OPTIONS)
    settings = {option.name: value(option) for option in own}
    named = _words(backend_list.lower())
    for backend in named:
        if backend not in BACKENDS:
            raise unknown("backend", backend, BACKENDS)
    cpu_only = Options(select, settings=settings)
    if named and "cuda" not in named:
        return cpu_only

    nvcc = toolchain.find_nvcc(nvcc_path)
    if nvcc is None:
        missing = "nvcc was not found on PATH, or through CUDA_HOME or CUDACXX"
        if named:
            raise UserError(f"backends names cuda, but {missing}")
        notice(f"only the CPU backend is selected: {missing}")
        return cpu_only

    usable = _usable_archs(arch_list, nvcc)
    if not usable:
        none_left = f"no CUDA arch is left: set archs to {archs.OLDEST} or newer"
        if named or arch_list:
            raise UserError(none_left)
        notice(f"only the CPU backend is selected, as {none_left}")
        return cpu_only
    backends = tuple(backend for backend in BACKENDS if not named or backend in named)
    return Options(select, backends, usable, settings, nvcc)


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
