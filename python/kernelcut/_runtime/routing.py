"""Which kernel serves a call. The extension and supports() both ask here, so they cannot differ."""

from __future__ import annotations

import sys
import warnings
from array import array
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import Any

from kernelcut import _C
from kernelcut._runtime.devices import KINDS, Device
from kernelcut._runtime.errors import KernelNotBuiltError
from kernelcut._runtime.manifest import INSTALLED, inventory
from kernelcut._runtime.switches import Switches, backend_name
from kernelcut.codegen import Added, UserError
from kernelcut.codegen.compile.backends.cuda_archs import OLDEST
from kernelcut.codegen.families import LIBRARY
from kernelcut.codegen.families.attention import FAMILY as ATTENTION
from kernelcut.codegen.install.inventory import Built, Inventory

_NO_KERNEL = 0


@dataclass(frozen=True)
class Decision:
    kernel: Built | None
    passed_over: Mapping[str, str]  # why each better kernel does not serve, by name


class Router(dict[bytes, int]):
    """The key of a call, as dispatch.h packs it, to the address of its Table::Kernel.

    A call pays one look-up.
    """

    def __init__(
        self,
        backend: str | None = None,
        implementation: str | None = None,
        switches: Switches | None = None,
        kernel: str | None = None,
    ) -> None:
        self._kernel = kernel
        self._backend, self._implementation, self._switches = backend, implementation, switches

    def __missing__(self, key: bytes) -> int:
        family_index, required, device_type, index, bits, *codes = memoryview(key).cast("i")
        family = LIBRARY.families[family_index]
        point = family.decode(codes)
        features = frozenset(f.name for at, f in enumerate(family.features) if bits >> at & 1)
        device = self.device(KINDS[device_type], index)
        names_decode = self._kernel and self._kernel.startswith("decode")
        if names_decode and not required and getattr(point, "op", None) == "prefill":
            return _NO_KERNEL  # it would take short sequences from the decode kernel that is named
        decision = self.decide(point, features, device)
        if not decision.kernel and required:
            decision = self._decide_again(point, features, device)
        elif not decision.kernel and self.switches.build:
            with suppress(KernelNotBuiltError):
                decision = self._decide_again(point, features, device)
        if decision.kernel:
            device.prepare()
        elif required:
            self._miss(point, features, device, decision)
        if self.switches.log and (decision.kernel or required):
            _say_once(_describe(point, features, device, decision))
        if self.switches.record and not family.always and not family.refusal(point, device.backend):
            from kernelcut._runtime.recording import record

            arch = str(device.arch) if device.arch else None
            record(self.switches.record, family.selector([point]), device.backend, arch)
        address = self[key] = _address_of(decision.kernel, point) if decision.kernel else _NO_KERNEL
        return address

    @property
    def switches(self) -> Switches:
        """Read at the first decision, so that all decisions agree."""
        self._switches = self._switches or Switches.from_environment()
        return self._switches

    @property
    def backend(self) -> str | None:
        return self._backend or self.switches.backend

    @property
    def disabled(self) -> frozenset[str]:
        return _disabled(inventory(), self.switches.disable)

    def device(self, kind: str, index: int | None) -> Device:
        device = Device.of(kind, index, self.backend)
        if self.backend not in (None, device.backend):
            source = "use_backend()" if self._backend else "KERNELCUT_BACKEND"
            raise ValueError(f"{source} asks for the {self.backend} backend, but q is on {kind}")
        return device

    def decide(self, point: Any, features: frozenset[str], device: Device) -> Decision:
        """The best built kernel that runs on the device and serves all of a call."""
        family = LIBRARY.family_of(point)
        passed_over: dict[str, str] = {}
        if family.refusal(point, device.backend):
            return Decision(None, passed_over)
        for name in device.implementations(self._implementation):
            if family.refusal(point, device.backend, name):
                continue
            for kernel in inventory().candidates(point, name):
                if not kernel.runs_on(device.arch):
                    continue
                if self._kernel and kernel.variant and kernel.name != self._kernel:
                    continue
                if kernel.name in self.disabled:
                    passed_over[kernel.name] = "KERNELCUT_DISABLE turns it off"
                elif limit := family.limit(point, name, features, kernel.variant):
                    passed_over[kernel.name] = f"{limit.reason} (rule {limit.name})"
                elif INSTALLED.admit(kernel.name):
                    return Decision(kernel, passed_over)
        return Decision(None, passed_over)

    def error(
        self,
        points: Sequence[Any],
        features: frozenset[str],
        device: Device,
        passed_over: Mapping[str, str],
    ) -> KernelNotBuiltError | ValueError:
        """What to raise for points that no kernel serves: ValueError if no build could."""
        built, family = inventory(), LIBRARY.family_of(points[0])
        miss = built.miss(points, device.backend, device.arch)
        if isinstance(miss, ValueError):
            return miss
        what = LIBRARY.selector(points)
        limits = {
            each: family.limit(points[0], each.name, features)
            for each in family.implementing(points[0])
            if each.backend == device.backend
            and not family.refusal(points[0], each.backend, each.name)
            and (
                not (device.arch and each.archs)
                or each in built.takers(family, each.backend, device.arch)
            )
        }
        if all(limits.values()):
            rule = next(filter(None, limits.values()))
            return ValueError(f"no build serves {what}: {rule.reason} (rule {rule.name})")
        general = [built.kernel(points[0], i.name) for i, limit in limits.items() if not limit]
        spare = not all(kernel and kernel.runs_on(device.arch) for kernel in general)
        cause = f"no other kernel serves {what} on {device}{why_not(passed_over)}"
        if passed_over and not spare:
            return KernelNotBuiltError(cause, miss.select)
        if device.arch and (passed_over or any(limits.values())):
            # This arch's own implementation is no use, so the portable one must be added.
            return built.not_built(cause, miss.select, device.backend, OLDEST)
        return miss

    def _decide_again(self, point: Any, features: frozenset[str], device: Device) -> Decision:
        """After a miss. Another process may have added the kernel, or this one may compile it."""
        INSTALLED.refresh()
        decision = self.decide(point, features, device)
        if not decision.kernel and self.switches.build:
            error = self.error([point], features, device, decision.passed_over)
            if isinstance(error, KernelNotBuiltError):
                INSTALLED.build_for(
                    error, self._error_with_other_ops(point, features, device, decision)
                )
                decision = self.decide(point, features, device)
        if decision.kernel:
            self.clear()  # of the calls that did without an optional kernel
        return decision

    def _miss(
        self, point: Any, features: frozenset[str], device: Device, decision: Decision
    ) -> None:
        """Raises, unless the reference may serve."""
        error = self.error([point], features, device, decision.passed_over)
        if isinstance(error, ValueError):
            raise ValueError(f"{_as_arguments(point)}{error}")
        if self.switches.fallback:
            _warn_once(f"the slow reference serves this call: {error}")
            return
        raise self._error_with_other_ops(point, features, device, decision)

    def _error_with_other_ops(
        self, point: Any, features: frozenset[str], device: Device, decision: Decision
    ) -> KernelNotBuiltError | ValueError:
        """A caller who lacks a family's other ops will need them, and should build only once."""
        others = (replace(point, op=op) for op in LIBRARY.family_of(point).ops if op != point.op)
        missing = [
            other
            for other in others
            if not self.decide(other, features, device).kernel
            and not LIBRARY.family_of(other).refusal(other, device.backend)
        ]
        return self.error([point, *missing], features, device, decision.passed_over)


@lru_cache(maxsize=8)
def _disabled(built: Inventory, text: str) -> frozenset[str]:
    if not text.strip("; "):
        return frozenset()
    try:
        names = frozenset(kernel.name for kernel in built.matching(text))
    except UserError as error:
        raise ValueError(f"KERNELCUT_DISABLE: {error}") from None
    if not names:
        _warn_once(f"KERNELCUT_DISABLE={text!r} matches no built kernel")
    return names


def _address_of(kernel: Built, point: Any) -> int:
    """An added kernel is in a library of its own, and any other in the extension's tables."""
    if isinstance(kernel, Added):
        return INSTALLED.load(kernel.record)
    implementation = LIBRARY.implementation_names.index(kernel.implementation.name)
    family, codes = LIBRARY.families.index(kernel.family), array("i", kernel.family.encode(point))
    return _C.find_kernel(family, implementation, codes.tobytes(), kernel.variant)


def why_not(passed_over: Mapping[str, str]) -> str:
    return "".join(f"; {name} is passed over, as {why}" for name, why in passed_over.items())


def _as_arguments(point: Any) -> str:
    """A point in the words of the attention call."""
    if LIBRARY.family_of(point) is not ATTENTION:
        return ""
    qk, v = point.head_dim
    return (
        f"q is {point.q} with head dim {qk}, k and v are {point.kv} with v's head dim {v}, "
        f"and out is {point.o}; "
    )


def _describe(point: Any, features: frozenset[str], device: Device, decision: Decision) -> str:
    call = LIBRARY.selector([point]) + (f" with {', '.join(sorted(features))}" if features else "")
    kernel = decision.kernel.name if decision.kernel else "the reference"
    return f"kernelcut: {call} on {device} runs {kernel}{why_not(decision.passed_over)}"


@cache
def _say_once(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


@cache
def _warn_once(message: str) -> None:
    warnings.warn(f"kernelcut: {message}", RuntimeWarning, stacklevel=2)


current_router = ContextVar("kernelcut_router", default=Router())  # noqa: B039 (a shared cache)

_shared_router = cache(Router)


class routed(AbstractContextManager[None]):
    """Sends calls to a router. One of these may be entered again, and by several threads."""

    _outer: ContextVar[tuple[Router, ...]] = ContextVar("kernelcut_outer_routers", default=())

    def __init__(self, router: Router) -> None:
        self._router = router

    def __enter__(self) -> None:
        self._outer.set((*self._outer.get(), current_router.get()))
        current_router.set(self._router)

    def __exit__(self, *error: object) -> None:
        *rest, previous = self._outer.get()
        self._outer.set(tuple(rest))
        current_router.set(previous)


def use_backend(name: str) -> AbstractContextManager[None]:
    """Within this context, this thread's calls run on the named backend or raise.

    It overrides ``KERNELCUT_BACKEND``. With neither, the tensors' device picks the backend.
    """
    backend = backend_name("the backend", name)
    switches = Switches.from_environment()
    if backend not in inventory().manifest["options"]["backends"] and not switches.build:
        cause = f"this install was built without the {backend} backend"
        raise inventory().not_built(cause, "", backend)
    return routed(_shared_router(backend, None, switches))


def use_implementation(name: str, kernel: str | None = None) -> AbstractContextManager[None]:
    """Reaches kernels that a faster implementation or a switch would hide.

    With ``kernel``, any other kernel that is preferred to a general one is left out.
    """
    built = {kernel.implementation for kernel in inventory().kernels.values()}
    backends = {each.name: each.backend for each in LIBRARY.implementations if each in built}
    if name not in backends:
        raise ValueError(f"the implementation must be one of {', '.join(backends)}; got {name!r}")
    return routed(_shared_router(backends[name], name, Switches(), kernel))
