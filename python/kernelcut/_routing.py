"""From a device to an implementation, and what to say when no kernel serves a call."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING, NoReturn

from kernelcut import _C
from kernelcut._devices import BACKENDS, CPU_ORDINAL, Device
from kernelcut._errors import KernelNotBuiltError
from kernelcut._manifest import built_kernel, manifest
from kernelcut.codegen import archs, pip_command
from kernelcut.codegen.families.attention import FAMILY, OPS, Point, make_point

if TYPE_CHECKING:
    import torch

_built = cache(manifest)  # shared, so never changed


@dataclass(frozen=True)
class Support:
    """True when served. Otherwise ``reason`` says why, and ``select`` what to build, if any."""

    served: bool
    reason: str
    select: str | None = None

    def __bool__(self) -> bool:
        return self.served


class Router(dict[int, int | None]):
    """Device ordinal to implementation index. A dict, so that a call pays one look-up."""

    def __init__(self, backend: str | None = None, implementation: str | None = None) -> None:
        self._backend = backend
        self._implementation = implementation

    def __missing__(self, ordinal: int) -> int | None:
        target = Device.of(ordinal)
        if conflict := self.conflict(target):
            raise ValueError(conflict)
        name = self.implementation_for(target)
        index = self[ordinal] = _C.IMPLEMENTATIONS.index(name) if name else None
        return index

    @property
    def backend(self) -> str | None:
        named = os.environ.get("KERNELCUT_BACKEND", "").strip()
        return self._backend or (_backend_name("KERNELCUT_BACKEND", named) if named else None)

    def conflict(self, target: Device) -> str | None:
        if self.backend in (None, target.backend):
            return None
        source = "use_backend()" if self._backend else "KERNELCUT_BACKEND"
        return f"{source} asks for the {self.backend} backend, but q is on {target.backend}"

    def implementation_for(self, target: Device) -> str | None:
        allowed = (n for n in target.implementations(_built()) if self._implementation in (None, n))
        return next(allowed, None)

    def support(self, points: list[Point], target: Device) -> Support:
        for point in points:
            if rule := FAMILY.refusal(point, target.backend):
                what = FAMILY.selector([point])
                return Support(False, f"no build serves {what}: {rule.reason} (rule {rule.name})")
        if target.arch and target.arch < archs.OLDEST:
            return Support(
                False, f"no build serves {target}: the kernels need {archs.OLDEST} or later"
            )

        implementation = self.implementation_for(target)
        kernels = {p: implementation and built_kernel(p, implementation) for p in points}
        missing = [point for point, kernel in kernels.items() if not kernel]
        if not missing:
            return Support(True, f"served by {', '.join(map(str, kernels.values()))}")
        select = FAMILY.selector(missing)
        return Support(False, _not_built(target, select), select)

    def raise_miss(
        self, ordinal: int, op: str, q: str, kv: str, o: str, head_dim: tuple[int, int], page: int
    ) -> NoReturn:
        """Called by the extension when its table has no kernel for a call."""
        point = Point(op, q, kv, o, head_dim, page or None)
        # A caller who lacks both ops will need both, and should have to build only once.
        points = [point, *(replace(point, op=other) for other in OPS if other != op)]
        answer = self.support(points, Device.of(ordinal))
        if answer.select is not None:
            raise KernelNotBuiltError(answer.reason, answer.select)
        raise ValueError(
            f"q is {q} with head dim {head_dim[0]}, k and v are {kv} with v's head dim "
            f"{head_dim[1]}, and out is {o}; {answer.reason}"
        )


def _not_built(target: Device, select: str) -> str:
    built = _built()
    options = built["options"]
    if target.backend not in options["backends"]:
        cause = f"this install was built without the {target.backend} backend"
    elif target.arch and not target.implementations(built):
        cause = f"the GPU's arch is {target.arch}, and this install was built for "
        cause += ", ".join(options["archs"])
    else:
        cause = f"this install has no kernel for {select} on {target}"
    command = pip_command(built, select, target.backend, str(target.arch) if target.arch else None)
    return f"{cause}. To add it and keep what is built, run:\n  {command}"


def _backend_name(source: str, name: object) -> str:
    if not isinstance(name, str) or name.lower() not in BACKENDS:
        raise ValueError(f"{source} must be one of {', '.join(BACKENDS)}; got {name!r}")
    return name.lower()


current_router = ContextVar("kernelcut_router", default=Router())  # noqa: B039 (a shared cache)


@contextmanager
def _routed(router: Router) -> Iterator[None]:
    token = current_router.set(router)
    try:
        yield
    finally:
        current_router.reset(token)


def use_backend(name: str) -> AbstractContextManager[None]:
    """Within this context, this thread's calls run on the named backend or raise.

    It overrides ``KERNELCUT_BACKEND``. With neither, the tensors' device picks the backend.
    """
    backend = _backend_name("the backend", name)
    built = _built()
    if backend not in built["options"]["backends"]:
        raise KernelNotBuiltError(_not_built(Device(backend), ""), built["selector"])
    return _routed(Router(backend))


def use_implementation(name: str) -> AbstractContextManager[None]:
    """Reaches kernels that a faster implementation would hide, such as sm80's on Hopper."""
    backends = {kernel["implementation"]: kernel["backend"] for kernel in _built()["kernels"]}
    if name not in backends:
        raise ValueError(f"the implementation must be one of {', '.join(backends)}; got {name!r}")
    return _routed(Router(backends[name], name))


def supports(
    *,
    op: str | None = None,
    q: str | torch.dtype,
    kv: str | torch.dtype | None = None,
    o: str | torch.dtype | None = None,
    head_dim: int | str | tuple[int, int],
    page: int | None = None,
    device: str | int | torch.device | None = None,
) -> Support:
    """Whether this install serves a point. The answer has ``.reason`` and ``.select``.

    ``op=None`` asks about both ops, and ``page=None`` about contiguous KV. The default device is
    that of the backend in force, else the current GPU, else the CPU.
    """
    router = current_router.get()
    points = [
        make_point(op=each, q=q, kv=kv, o=o, head_dim=head_dim, page=page)
        for each in (OPS if op is None else [op])
    ]
    target = _device_of(router.backend if device is None else device)
    if conflict := router.conflict(target):
        return Support(False, conflict)
    return router.support(points, target)


def _device_of(device: str | int | torch.device | None) -> Device:
    import torch

    has_gpu = torch.cuda.is_available()
    if device is None:
        device = "cuda" if has_gpu else "cpu"
    kind, _, index = (f"cuda:{device}" if isinstance(device, int) else str(device)).partition(":")
    if _backend_name("device", kind) == "cpu":
        return Device.of(CPU_ORDINAL)
    if not has_gpu:
        return Device("cuda")
    if index and not (index.isdecimal() and int(index) < torch.cuda.device_count()):
        raise ValueError(f"device must be one of {torch.cuda.device_count()} GPUs; got {device!r}")
    return Device.of(int(index) if index else torch.cuda.current_device())
