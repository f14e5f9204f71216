"""The manifest-driven checks. Every call goes through the public API.

Each op's verify module gives

- ``checks(kernel, selected points, device)``: the calls that prove one of its kernels;
- ``apis(kernel)``: the public functions whose every argument those calls must try; and unless the
  family is in every build,
- ``sample_points()`` and ``call(point, device)``, with which its misses are tried.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cache
from types import ModuleType
from typing import Any, Literal

import torch

from kernelcut import _C
from kernelcut._runtime.devices import Device
from kernelcut._runtime.errors import KernelNotBuiltError
from kernelcut._runtime.manifest import inventory
from kernelcut._runtime.routing import Decision, Router, routed, use_implementation
from kernelcut._runtime.switches import Switches
from kernelcut._verify.witness import NotTried, Witness
from kernelcut.codegen import Family
from kernelcut.codegen.families import LIBRARY
from kernelcut.codegen.install.inventory import Built
from kernelcut.codegen.install.reachability import wrong_with_hint


@dataclass(frozen=True)
class Outcome:
    name: str
    status: Literal["passed", "failed", "not run"]
    calls: int = 0
    problems: list[str] = field(default_factory=list)
    reason: str = ""  # why it was not run
    untried: list[str] = field(default_factory=list)  # why some of its trials were left out


class _NotAccepted(Exception):
    """The kernel's record or a rule bars it from a call, so that it is never given one like it."""


class _ToOneKernel(Router):
    """Reaches a kernel that another would hide, and stops the calls that it does not accept."""

    def __init__(self, kernel: Built) -> None:
        own = kernel.implementation
        super().__init__(own.backend, own.name, Switches(), kernel.name)
        self._tried = kernel

    def decide(self, point: Any, features: frozenset[str], device: Device) -> Decision:
        kernel, family = self._tried, LIBRARY.family_of(point)
        is_own = family is kernel.family and family.fold(point) == kernel.point
        if is_own and family.limit(point, kernel.implementation.name, features, kernel.variant):
            raise _NotAccepted
        return super().decide(point, features, device)


def choose_kernels(select: str = "", patterns: str = "", backend: str | None = None) -> list[Built]:
    """Those that pass every filter. A point's kernels come together, to share its references."""
    kernels = [
        kernel
        for kernel in inventory().matching(select)
        if backend in (None, kernel.implementation.backend)
        and any(fnmatchcase(kernel.name, f"*{p.strip().lower()}*") for p in patterns.split(","))
    ]
    if not kernels:
        raise ValueError("no built kernel matches; `kernelcut list` shows those of this install")
    return sorted(kernels, key=lambda kernel: (kernel.family.name, str(kernel.point)))


def device_is_usable(device: str) -> bool:
    """False once a kernel has faulted on a GPU, after which the process cannot use it."""
    try:
        if device.startswith("cuda"):
            torch.cuda.synchronize(device)
    except RuntimeError:
        return False
    return True


def check_kernel(
    kernel: Built,
    device: str,
    announce: Callable[[str], None] = lambda _: None,
    most_problems: int = 10,
) -> Outcome:
    """The kernel is what its calls reach, it is right, and it serves its selected points."""
    problems, untried, calls = [], set(), 0
    backend, folded = kernel.implementation.backend, _selected().get(kernel.point, [])
    selected = [point for point in folded if not kernel.family.refusal(point, backend)]
    op = _checks_of(kernel.family)
    witness, router = Witness(op.apis(kernel)), _ToOneKernel(kernel)
    for check in op.checks(kernel, selected, device):
        announce(f"{kernel.name}: {check}")
        try:
            with routed(router):
                found = witness.run(check)
        except _NotAccepted:
            continue
        except NotTried as reason:
            untried.add(str(reason))
            continue
        except (RuntimeError, ValueError, TypeError) as error:
            found = [f"{type(error).__name__}: {error}"]
        else:
            if kernel.name not in witness.launched or (found and len(witness.launched) > 1):
                found.append(f"the call launched {' and '.join(witness.launched) or 'nothing'}")
        calls += 1
        if found:
            problems.append("\n    ".join([str(check), *found]))
            if len(problems) == most_problems or not device_is_usable(device):
                break
    problems = problems or witness.untried()
    status: Literal["passed", "failed"] = "failed" if problems else "passed"
    return Outcome(kernel.name, status, calls, problems, untried=sorted(untried))


def check_misses(implementation: str, device: str) -> Outcome:
    """Each valid point that no kernel serves raises, with a selector that would add it."""
    if implementation == "xmx":  # the plain kernels serve what it lacks
        return Outcome(implementation, "passed")
    (backend,) = (each.backend for each in LIBRARY.implementations if each.name == implementation)
    points = [
        point
        for family in LIBRARY.families
        if not family.always
        for point in _checks_of(family).sample_points()
        if not family.refusal(point, backend) and not inventory().kernel(point, implementation)
    ]
    problems = [
        f"{LIBRARY.selector([point])}: {problem}"
        for point in points
        if (problem := _wrong_with_miss(point, implementation, device))
    ]
    return Outcome(implementation, "failed" if problems else "passed", len(points), problems)


def _checks_of(family: Family[Any]) -> ModuleType:
    from kernelcut._ops.attention.verify import checks as attention
    from kernelcut._ops.cache import verify as cache
    from kernelcut._ops.indexer import verify as indexer
    from kernelcut._ops.merge import verify as merge
    from kernelcut._ops.plan import verify as plan
    from kernelcut._ops.sparse import verify as sparse

    modules = {
        "attention": attention,
        "cache": cache,
        "indexer": indexer,
        "merge": merge,
        "plan": plan,
        "sparse": sparse,
    }
    return modules[family.name]


@cache
def _selected() -> dict[Any, list[Any]]:
    """The requested points, by the point that they fold into."""
    selected: dict[Any, list[Any]] = {}
    for point in inventory().requested:
        selected.setdefault(LIBRARY.family_of(point).fold(point), []).append(point)
    return selected


def _wrong_with_miss(point: Any, implementation: str, device: str) -> str | None:
    try:
        with use_implementation(implementation):
            _checks_of(LIBRARY.family_of(point)).call(point, device)
    except KernelNotBuiltError as error:
        return wrong_with_hint(LIBRARY, point, error)
    return f"the manifest has no kernel for it, yet it launched {_C.last_kernels()}"
