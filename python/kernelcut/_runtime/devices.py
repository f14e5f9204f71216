"""Where a call runs: its tensors' device, and the backend that serves it there."""

from __future__ import annotations

from dataclasses import dataclass

from kernelcut._runtime import sycl
from kernelcut._runtime.manifest import inventory
from kernelcut.codegen.declare import archs
from kernelcut.codegen.families import LIBRARY
from kernelcut.codegen.families.implementations import XMX

BACKENDS = LIBRARY.backends

# DLPack's device types, as torch names them.
KINDS = {1: "cpu", 2: "cuda", 14: "xpu"}

# The backends that take the tensors of each kind of device. The first is its usual one.
_BACKENDS_OF = {"cpu": ("cpu", "sycl"), "cuda": ("cuda",), "xpu": ("sycl",)}


@dataclass(frozen=True)
class Device:
    """A backend and, where there is a GPU to ask, its arch."""

    backend: str
    arch: archs.Arch | None = None
    on_xpu: bool = False
    xpu_index: int | None = None

    @classmethod
    def of(cls, kind: str, index: int | None, wanted: str | None = None) -> Device:
        """Its backend is the wanted one, if that takes such tensors. No index means no device."""
        backends = _BACKENDS_OF[kind]
        backend = wanted if wanted in backends else backends[0]
        if kind == "xpu":
            return cls(backend, on_xpu=True, xpu_index=index)
        if kind != "cuda" or index is None:
            return cls(backend)
        import torch

        return cls(backend, archs.Arch(*torch.cuda.get_device_capability(index)))

    def __str__(self) -> str:
        return f"a GPU of arch {self.arch}" if self.arch else f"the {self.backend} backend"

    def implementations(self, only: str | None = None) -> list[str]:
        """The built ones that serve it, the best first. The emulated XMX must be asked for."""
        built = inventory().implementations(self.backend, self.arch)
        others = [name for name in built if name != XMX.name]
        if only not in (None, XMX.name):
            return [name for name in others if name == only]
        # The plain kernels serve the calls that it does not.
        if XMX.name in built and (only or (self.on_xpu and sycl.has_matrix_engine(self.xpu_index))):
            return [XMX.name, *others]
        return others

    def prepare(self) -> None:
        """Called before a kernel first runs here. Raises if the backend cannot start."""
        if self.backend == "sycl":
            sycl.start(self.on_xpu)


def locate(device: object, backend: str | None) -> tuple[str, int | None]:
    """The kind and index of a torch device. None is where the backend in force usually runs, or
    else the current GPU, or else the CPU."""
    import torch

    has_gpu = torch.cuda.is_available()
    if device is None:
        kinds = [kind for kind, backends in _BACKENDS_OF.items() if backend in backends]
        device = kinds[0] if kinds else "cuda" if has_gpu else "cpu"
    text = f"cuda:{device}" if isinstance(device, int) else str(device)
    kind, _, index = text.lower().partition(":")
    if kind not in _BACKENDS_OF:
        raise ValueError(f"device must be one of {', '.join(_BACKENDS_OF)}; got {kind!r}")
    if kind == "xpu" and index.isdecimal() and int(index) < torch.xpu.device_count():
        return kind, int(index)
    if kind != "cuda" or not has_gpu:
        return kind, None
    if index and not (index.isdecimal() and int(index) < torch.cuda.device_count()):
        raise ValueError(f"device must be one of {torch.cuda.device_count()} GPUs; got {device!r}")
    return kind, int(index) if index else torch.cuda.current_device()


def local_implementations() -> dict[str, str]:
    """Each built implementation that this machine can run, with a torch device that runs it."""
    import torch

    gpus = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    devices = [("cpu", Device("cpu")), *((f"cuda:{i}", Device.of("cuda", i)) for i in gpus)]
    if "sycl" in inventory().manifest["options"]["backends"] and not sycl.problem():
        kind = "xpu" if torch.xpu.is_available() else "cpu"
        devices.append((kind, Device.of(kind, None, "sycl")))
    found: dict[str, str] = {}
    for name, device in devices:
        for implementation in device.implementations(XMX.name if name == "cpu" else None):
            found.setdefault(implementation, name)
    return found
