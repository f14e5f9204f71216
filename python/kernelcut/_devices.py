"""Which of the built implementations a device can run."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from kernelcut._manifest import manifest
from kernelcut.codegen import archs
from kernelcut.codegen.families.attention import FAMILY

BACKENDS = tuple(dict.fromkeys(each.backend for each in FAMILY.implementations))
CPU_ORDINAL = -1


@dataclass(frozen=True)
class Device:
    """A backend and, where there is a GPU to ask, its arch."""

    backend: str
    arch: archs.Arch | None = None

    @classmethod
    def of(cls, ordinal: int) -> Device:
        if ordinal == CPU_ORDINAL:
            return cls("cpu")
        import torch

        return cls("cuda", archs.Arch(*torch.cuda.get_device_capability(ordinal)))

    def __str__(self) -> str:
        return f"a GPU of arch {self.arch}" if self.arch else f"the {self.backend} backend"

    def implementations(self, built: dict[str, Any]) -> list[str]:
        """Those of a manifest that run here. One made for this very arch comes first."""
        present = {kernel["implementation"] for kernel in built["kernels"]}
        return [
            each.name
            for each in sorted(FAMILY.implementations, key=lambda each: each.arch is None)
            if each.name in present
            and each.backend == self.backend
            and (self.arch is None or _runs(built["targets"][each.name], self.arch))
        ]


def _runs(target: dict[str, Any], gpu: archs.Arch) -> bool:
    """Machine code runs on its own arch, and PTX on any that is at least as new."""
    if str(gpu) in target["archs"]:
        return True
    return target["ptx"] is not None and archs.parse(target["ptx"])[0] <= gpu


def local_implementations() -> dict[str, str]:
    """Each built implementation that this machine can run, with a torch device that runs it."""
    import torch

    devices = {"cpu": CPU_ORDINAL}
    if torch.cuda.is_available():
        devices |= {f"cuda:{ordinal}": ordinal for ordinal in range(torch.cuda.device_count())}
    built = manifest()
    found: dict[str, str] = {}
    for device, ordinal in devices.items():
        for name in Device.of(ordinal).implementations(built):
            found.setdefault(name, device)
    return found
