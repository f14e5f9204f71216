"""The manifest-driven checks. Every call goes through the public API.

Each op's verify module gives

- ``checks(kernel, selected points, device)``: the calls that prove one of its kernels; and unless
  the family is in every build,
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
from kernelcut._runtime.errors import KernelNotBuiltError
from kernelcut._runtime.manifest import inventory
from kernelcut._runtime.routing import use_implementation
from kernelcut.codegen import Family
from kernelcut.codegen.families import LIBRARY
from kernelcut.codegen.inventory import Built
from kernelcut.codegen.testing import wrong_with_hint


@dataclass(frozen=True)
class Check:
    label: str
    run: Callable[[], list[str]]  # makes a call, and gives what is wrong with its result


@dataclass(frozen=True)
class Outcome:
    name: str
    status: Literal["passed", "failed", "not run"]
    calls: int = 0
    problems: list[str] = field(default_factory=list)
    reason: str = ""  # why it was not run


def choose_kernels(select: str = "", patterns: str = "", backend: str | None = None) -> list[Built]:
    """The built kernels that pass every filter."""
    kernels = [
        kernel
        for kernel in inventory().matching(select)
        if backend in (None, kernel.implementation.backend)
        and any(fnmatchcase(kernel.name, f"*{p.strip().lower()}*") for p in patterns.split(","))
    ]
    if not kernels:
        raise ValueError("no built kernel matches; `kernelcut list` shows those of this install")
    return kernels


def device_is_usable(device: str) -> bool:
    """False once a kernel has faulted on a GPU, after which the process cannot use it."""
    try:
        if device.startswith("cuda"):
            torch.cuda.synchronize(device)
    except RuntimeError:
        return False
    return True


def check_kernel(
    kernel: Built, device: str, announce: Callable[[str], None] = lambda _: None
) -> Outcome:
    """The kernel is what its calls reach, it is right, and it serves its selected points."""
    problems, calls = [], 0
    backend, folded = kernel.implementation.backend, _selected().get(kernel.point, [])
    selected = [point for point in folded if not kernel.family.refusal(point, backend)]
    for check in _checks_of(kernel.family).checks(kernel, selected, device):
        announce(f"{kernel.name}: {check.label}")
        calls += 1
        try:
            with use_implementation(kernel.implementation.name):
                found = check.run()
        except (RuntimeError, ValueError, TypeError) as error:
            problems.append(f"{check.label}\n    {type(error).__name__}: {error}")
            if not device_is_usable(device):
                break
            continue
        launched = _C.last_kernels()
        if kernel.name not in launched or (found and len(launched) > 1):
            found.append(f"the call launched {' and '.join(launched) or 'nothing'}")
        if found:
            problems.append("\n    ".join([check.label, *found]))
    return Outcome(kernel.name, "failed" if problems else "passed", calls, problems)


def check_misses(implementation: str, device: str) -> Outcome:
    """Each valid point that no kernel serves raises, with a selector that would add it."""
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
    from kernelcut._ops.sparse import verify as sparse

    modules = {
        "attention": attention,
        "cache": cache,
        "indexer": indexer,
        "merge": merge,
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
