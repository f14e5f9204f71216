"""CUDA architectures, as ``TORCH_CUDA_ARCH_LIST`` and CMake spell them, and as nvcc does."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ...declare.arch_scheme import Archs, NoArchLeft, Wishes
from ...declare.archs import Arch, Target
from ...declare.compiler import Compiler
from ...declare.implementation import Implementation
from ...errors import UserError, did_you_mean, notice
from ...given import Given
from . import cuda_toolkit

OLDEST = Arch(8, 0)  # for a library that sets none
_DEFAULT = "8.0;9.0"
_PRESENT = ("native", "auto")
_FIRST_WITH_SUFFIX = {"": Arch(0, 0), "a": Arch(9, 0), "f": Arch(10, 0)}

_GENERATIONS = {
    "kepler": "3.5",
    "kepler+tesla": "3.7",
    "maxwell": "5.0 5.2",
    "maxwell+tegra": "5.3",
    "pascal": "6.0 6.1",
    "volta": "7.0",
    "volta+tegra": "7.2",
    "turing": "7.5",
    "ampere": "8.0 8.6",
    "ampere+tegra": "8.7",
    "ada": "8.9",
    "hopper": "9.0",
    "blackwell": "10.0 10.3 12.0 12.1",
    "blackwell+tegra": "11.0",
    # Words for every GPU. The archs between and after these run their machine code or their PTX.
    "all": "8.0 8.6 8.9 9.0 10.0 12.0",
    "all-major": "8.0 9.0 10.0 12.0",
    "common": "8.0 8.6 8.9 9.0 10.0 12.0",
}


class Spelled(Arch):
    """An arch with what followed its number. It equals the bare arch, which a GPU reports."""

    suffix = ""  # "a" for this arch's own instructions, and "f" for those of its family
    with_ptx = False

    def runs_on(self, gpu: Arch) -> bool:
        if self.suffix == "a":
            return gpu == self
        return gpu >= self and (gpu.major == self.major or (self.with_ptx and not self.suffix))


def parse(entry: str) -> list[Spelled]:
    """The archs of one list entry."""
    word = re.sub(r"(\+ptx|-real|-virtual)$", "", entry.lower())
    if word in _GENERATIONS:
        return [arch for number in _GENERATIONS[word].split() for arch in parse(number)]
    if word in _PRESENT:
        if not (present := cuda_toolkit.present_gpus()):
            raise UserError(f"{entry!r} means this machine's GPUs, and nvidia-smi lists none")
        return [arch for number in present.split(";") for arch in parse(number)]
    word = re.sub(r"^([1-9]|1[0-9])([af]?)$", r"\1.0\2", word)  # a major alone
    match = re.fullmatch(r"(?:sm_?|compute_)?([1-9][0-9]?)\.?([0-9])([af]?)", word)
    if not match:
        hint = did_you_mean(word, _GENERATIONS)
        raise UserError(f"{entry!r} is not a CUDA arch such as 8.0, 9.0a, 8.6+PTX or Hopper{hint}")
    arch = Spelled(int(match[1]), int(match[2]))
    arch.suffix = match[3] if arch >= _FIRST_WITH_SUFFIX[match[3]] else ""
    arch.with_ptx = entry.lower().endswith("+ptx")
    return [arch]


class CudaArchs(Archs):
    def __init__(self) -> None:
        super().__init__("", "")

    def parse(self, word: str) -> Sequence[Spelled]:
        return parse(word)

    def choose(self, wishes: Wishes, compiler: Compiler | None) -> tuple[Arch, ...]:
        if wishes.named:
            usable = self._usable(_parsed(wishes.named, "archs"), wishes, compiler)
        else:
            # CMake fills a host's list with nvcc's default, which is often too old to count.
            usable = self._usable(_of_host(wishes.of_host, compiler), wishes, compiler)
            usable = usable or self._usable(_inherited(compiler), wishes, compiler)
        if not usable:
            oldest = _oldest(wishes.oldest)
            raise NoArchLeft(f"no CUDA arch is left: set archs to {oldest} or newer")
        return usable

    def _usable(
        self, archs: Iterable[Arch], wishes: Wishes, compiler: Compiler | None
    ) -> tuple[Arch, ...]:
        usable: list[Arch] = []
        for arch in sorted(set(archs)):
            if why := self.too_old(arch, wishes.oldest, wishes.listed):
                notice(f"skipping CUDA arch {arch}: {why}")
            elif isinstance(compiler, cuda_toolkit.Nvcc) and arch not in compiler.archs:
                problem = f"CUDA arch {arch}: nvcc {compiler.version} cannot compile for it"
                if (stand_in := _ptx_for(arch, usable, wishes, compiler)) is None:
                    notice(f"skipping {problem}")
                    continue
                notice(f"skipping {problem}, so that GPU will run the PTX of {stand_in}")
                usable += [stand_in] * (stand_in not in usable)
            else:
                usable.append(arch)
        return tuple(sorted(usable))

    def first(self, oldest: str) -> Arch:
        return _oldest(oldest)

    def too_old(self, arch: Arch, oldest: str, listed: Sequence[str]) -> str:
        needed = min([_oldest(oldest), *(own for word in listed for own in parse(word))])
        return f"the kernels need {needed} or later" if arch < needed else ""

    def targets(
        self, implementations: Sequence[Implementation], archs: Sequence[Arch], oldest: str
    ) -> dict[Implementation, Target]:
        listed = {each: _listed(each) for each in implementations if each.archs}
        portable = [each for each in implementations if not each.archs]
        pairs = [(each, own) for each, spelled in listed.items() for own in spelled]
        taken: dict[Implementation, dict[Arch, Spelled]] = {each: {} for each in listed}
        left = []
        for arch in archs:
            able = [(each, own) for each, own in pairs if own.runs_on(arch)]
            nearest = max((own for _, own in able), default=None)
            if portable and arch >= _oldest(oldest) and not any(_claims(a, arch) for _, a in able):
                left.append(arch)
                continue
            for each, own in able:
                if own == nearest:
                    taken[each][arch] = own
        targets = {each: _own_target(served) for each, served in taken.items() if served}
        return targets | {each: _portable_target(left) for each in portable if left}

    def runs(self, target: Mapping[str, Any], arch: Arch) -> bool:
        """Machine code runs on its own arch, and PTX on any that is at least as new."""
        if str(arch) in target["archs"]:
            return True
        return target["ptx"] is not None and parse(target["ptx"])[0] <= arch


def _oldest(text: str) -> Arch:
    return min(parse(text)) if text else OLDEST


def _parsed(entries: Iterable[Given], source: str) -> list[Spelled]:
    """A list that was written for other programs too may hold entries that mean nothing here."""
    archs = []
    for entry in entries:
        try:
            archs += parse(entry.text)
        except UserError as error:
            notice(f"skipping an entry of {source}: {error}")
    return archs


def _of_host(text: str, compiler: Compiler | None) -> Sequence[Arch]:
    if text in ("all", "all-major") and isinstance(compiler, cuda_toolkit.Nvcc):
        return [arch for arch in compiler.archs if text == "all" or arch.minor == 0]
    text = cuda_toolkit.present_gpus() if text == "native" else text
    return _parsed(Given(text).words(), "CMAKE_CUDA_ARCHITECTURES")


def _inherited(compiler: Compiler | None) -> list[Spelled]:
    entries = list(Given(os.environ.get("TORCH_CUDA_ARCH_LIST", "")).words())
    present = "" if entries else cuda_toolkit.present_gpus()
    # A list may be meant for other machines, but these GPUs have this driver.
    if present and compiler and (problem := cuda_toolkit.driver_problem(compiler.version)):
        raise NoArchLeft(problem)
    return _parsed(entries or Given(present or _DEFAULT).words(), "TORCH_CUDA_ARCH_LIST")


def _ptx_for(
    gpu: Arch, chosen: Sequence[Arch], wishes: Wishes, nvcc: cuda_toolkit.Nvcc
) -> Arch | None:
    """An arch whose portable kernels also run on a GPU that nvcc does not know."""
    claimed = {arch for word in wishes.listed for arch in parse(word)}
    able = {arch for arch in nvcc.archs if _oldest(wishes.oldest) <= arch < gpu} - claimed
    return min(able.intersection(chosen), default=None) or max(able, default=None)


def _listed(implementation: Implementation) -> list[Spelled]:
    return [arch for word in implementation.archs for arch in parse(word)]


def _claims(own: Spelled, arch: Arch) -> bool:
    """Whether an implementation that could serve an arch does so ahead of a portable one."""
    return own == arch or own.suffix == "f"


def _own_target(served: Mapping[Arch, Spelled]) -> Target:
    compiled = sorted(set(served.values()))
    flags = [_gencode(arch, "sm", arch.suffix) for arch in compiled]
    flags += [_gencode(arch, "compute", arch.suffix) for arch in compiled if arch.with_ptx]
    ptx = min((arch for arch in compiled if arch.with_ptx and not arch.suffix), default=None)
    return Target(tuple(sorted({*served, *compiled})), tuple(flags), ptx)


def _portable_target(archs: Sequence[Arch]) -> Target:
    """PTX of the oldest arch runs on every newer GPU."""
    flags = [_gencode(arch, "sm", getattr(arch, "suffix", "")) for arch in archs]
    return Target(tuple(archs), (*flags, _gencode(min(archs), "compute")), min(archs))


def _gencode(arch: Arch, kind: str, suffix: str = "") -> str:
    code = arch.code + suffix
    return f"-gencode=arch=compute_{code},code={kind}_{code}"
