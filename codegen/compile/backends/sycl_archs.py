"""The Intel GPUs that SYCL kernels can be compiled for ahead of time."""

from __future__ import annotations

import shutil
from collections.abc import Mapping, Sequence
from typing import Any

from ...declare.arch_scheme import Archs, NoArchLeft, Wishes
from ...declare.archs import AnyArch
from ...declare.compiler import Compiler
from ...errors import UserError, did_you_mean

# As ocloc names them.
_GPUS = ("pvc", "acm-g10", "acm-g11", "acm-g12", "bmg-g21", "lnl-m")
_ALCHEMIST = ("acm-g10", "acm-g11", "acm-g12")
_OTHER_NAMES = {
    "dg2": _ALCHEMIST,
    "alchemist": _ALCHEMIST,
    **{name.replace("acm", "dg2"): (name,) for name in _ALCHEMIST},
    "bmg": ("bmg-g21",),
    "battlemage": ("bmg-g21",),
    "lnl": ("lnl-m",),
}


class IntelArchs(Archs):
    def __init__(self) -> None:
        super().__init__("", "")

    def parse(self, word: str) -> Sequence[str]:
        name = word.lower().replace("_", "-").removeprefix("intel-gpu-")
        if name not in _GPUS and name not in _OTHER_NAMES:
            hint = did_you_mean(name, (*_GPUS, *_OTHER_NAMES))
            raise UserError(f"{word!r} is none of the Intel GPUs {', '.join(_GPUS)}{hint}")
        return _OTHER_NAMES.get(name, (name,))

    def choose(self, wishes: Wishes, compiler: Compiler | None) -> tuple[AnyArch, ...]:
        gpus = super().choose(wishes, compiler)
        if gpus and compiler and not shutil.which("ocloc"):
            raise NoArchLeft(
                f"compiling for {', '.join(map(str, gpus))} needs ocloc on PATH, from the package "
                "intel-ocloc or intel-opencl-icd. With no Intel GPU in archs, its driver "
                "translates each kernel at first use"
            )
        return gpus

    def flags(self, archs: Sequence[AnyArch]) -> tuple[str, ...]:
        """SPIR-V stays, for every other device."""
        names = (f"intel_gpu_{gpu}".replace("-", "_") for gpu in archs)
        return (f"-fsycl-targets={','.join(names)},spir64",) if archs else ()

    def runs(self, target: Mapping[str, Any], arch: Any) -> bool:
        return True
