"""CUDA architectures, as ``TORCH_CUDA_ARCH_LIST`` spells them and as nvcc does."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import NamedTuple

from .errors import UserError, did_you_mean


class Arch(NamedTuple):
    major: int
    minor: int

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}"

    @property
    def code(self) -> str:
        return f"{self.major}{self.minor}"


OLDEST = Arch(8, 0)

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
}


def parse(entry: str) -> list[Arch]:
    """The archs of one list entry. Suffixes are dropped, since each target knows what it needs."""
    word = entry.lower().removesuffix("+ptx")
    if word in _GENERATIONS:
        return [arch for number in _GENERATIONS[word].split() for arch in parse(number)]
    match = re.fullmatch(r"(?:sm_?|compute_)?([1-9][0-9]?)\.?([0-9])[af]?", word)
    if not match:
        hint = did_you_mean(word, _GENERATIONS)
        raise UserError(f"{entry!r} is not a CUDA arch such as 8.0, 9.0a, 8.6+PTX or Hopper{hint}")
    return [Arch(int(match[1]), int(match[2]))]


@dataclass(frozen=True)
class Target:
    """The GPUs that one implementation is compiled for."""

    archs: tuple[Arch, ...]
    portable: bool  # otherwise it uses instructions that only its own arch has

    @property
    def ptx(self) -> Arch | None:
        """PTX of the oldest arch runs on every newer GPU."""
        return min(self.archs) if self.portable else None

    @property
    def flags(self) -> list[str]:
        codes = [arch.code + ("" if self.portable else "a") for arch in self.archs]
        flags = [f"-gencode=arch=compute_{code},code=sm_{code}" for code in codes]
        if self.ptx:
            flags.append(f"-gencode=arch=compute_{self.ptx.code},code=compute_{self.ptx.code}")
        return flags
