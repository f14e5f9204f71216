"""The devices that kernels are compiled for."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple


class Arch(NamedTuple):
    """An arch that has a number, such as a compute capability. Other archs are their names."""

    major: int
    minor: int

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}"

    @property
    def code(self) -> str:
        return f"{self.major}{self.minor}"


AnyArch = Arch | str


@dataclass(frozen=True)
class Target:
    """The archs that one family compiles an implementation for."""

    archs: tuple[AnyArch, ...]
    flags: tuple[str, ...]
    ptx: Arch | None = None  # every arch from this one on can run it too

    @classmethod
    def union(cls, targets: Iterable[Target]) -> Target:
        distinct = list(dict.fromkeys(targets))
        return (
            cls(
                tuple(dict.fromkeys(arch for each in distinct for arch in each.archs)),
                tuple(dict.fromkeys(flag for each in distinct for flag in each.flags)),
                min((each.ptx for each in distinct if each.ptx), default=None),
            )
            if distinct[1:]
            else distinct[0]
        )

    def as_data(self) -> dict[str, object]:
        return {"archs": [str(arch) for arch in self.archs], "ptx": self.ptx and str(self.ptx)}
