"""The manifest-driven checks. Every call goes through the public API."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any, Literal

import torch

import kernelcut
from kernelcut import _C
from kernelcut._manifest import point_of
from kernelcut._routing import use_implementation
from kernelcut._verify.calls import Scenario, make_call, run_and_compare
from kernelcut._verify.scenarios import SHORT_LENGTHS, TRIALS, Dims
from kernelcut.codegen import selector
from kernelcut.codegen.families.attention import FAMILY, Point
from kernelcut.codegen.options import Options
from kernelcut.codegen.plan import make_plan


@dataclass(frozen=True)
class Kernel:
    name: str
    backend: str
    implementation: str
    point: Point  # with the head dims of its tile
    head_dims: list[tuple[int, int]]  # that it serves, smallest first
    selected: list[Point]

    def head_dim(self, dims: Dims) -> tuple[int, int]:
        qk, v = self.point.head_dim
        return {
            Dims.FULL: (qk, v),
            Dims.SMALLEST: self.head_dims[0],
            Dims.LESS_16: (qk - 16, v - 16),
            Dims.SHORT_V: (qk, v - 24),
        }[dims]


@dataclass(frozen=True)
class Outcome:
    name: str
    status: Literal["passed", "failed", "not run"]
    calls: int = 0
    problems: list[str] = field(default_factory=list)
    reason: str = ""  # why it was not run


def built_kernels() -> list[Kernel]:
    built = kernelcut.manifest()
    selected: dict[Point, list[Point]] = {}
    for point in map(point_of, built["requested"]):
        selected.setdefault(FAMILY.fold(point), []).append(point)
    return [
        Kernel(
            entry["name"],
            entry["backend"],
            entry["implementation"],
            point_of(entry),
            [(qk, v) for qk, v in entry["serves"]["head_dim"]],
            selected[FAMILY.fold(point_of(entry))],
        )
        for entry in built["kernels"]
    ]


def choose_kernels(select: str, patterns: str, backend: str | None) -> list[Kernel]:
    """The built kernels that pass every filter. An axis that a term leaves out matches all."""
    terms = selector.parse(select, FAMILY.axes)
    inclusions = [term for term in terms if not term.excludes]

    def serves(kernel: Kernel, term: selector.Term) -> bool:
        axes = [a for a in FAMILY.axes if a.name in term.named.keys() - term.wildcards]
        rows: list[dict[str, Any]] = selector.expand(term, axes, {})
        tile = FAMILY.fold(kernel.point)
        return any(FAMILY.fold(replace(tile, **row)) == tile for row in rows)

    kernels = [
        kernel
        for kernel in built_kernels()
        if backend in (None, kernel.backend)
        and any(fnmatchcase(kernel.name, f"*{p.strip().lower()}*") for p in patterns.split(","))
        and (not inclusions or any(serves(kernel, term) for term in inclusions))
        and not any(serves(kernel, term) for term in terms if term.excludes)
    ]
    if not kernels:
        raise ValueError("no built kernel matches; `kernelcut list` shows those of this install")
    return kernels


def device_is_usable(device: str) -> bool:
    """False once a kernel has faulted on a GPU, after which the process cannot use it."""
    try:
        if device != "cpu":
            torch.cuda.synchronize(device)
    except RuntimeError:
        return False
    return True


def check_kernel(
    kernel: Kernel, device: str, announce: Callable[[str], None] = lambda _: None
) -> Outcome:
    """The kernel is what its calls reach, it is right, and it serves its selected points."""
    problems, calls = [], 0
    for name, head_dim, scenario in _calls_for(kernel):
        label = f"{name} (head dim {head_dim[0]}/{head_dim[1]}; {scenario})"
        announce(f"{kernel.name}: {label}")
        calls += 1
        try:
            call = make_call(scenario, kernel.point.dtypes, head_dim, device, seed=calls)
            with use_implementation(kernel.implementation):
                found = run_and_compare(call)
        except (RuntimeError, ValueError, TypeError) as error:
            problems.append(f"{label}\n    {type(error).__name__}: {error}")
            if not device_is_usable(device):
                break
            continue
        launched = _C.last_kernels()
        if kernel.name not in launched or (found and len(launched) > 1):
            found.append(f"the call launched {' and '.join(launched) or 'nothing'}")
        if found:
            problems.append("\n    ".join([label, *found]))
    return Outcome(kernel.name, "failed" if problems else "passed", calls, problems)


def _calls_for(kernel: Kernel) -> Iterator[tuple[str, tuple[int, int], Scenario]]:
    for trial in TRIALS[kernel.point.op]:
        if kernel.backend != "cpu" or not trial.gpu_only:
            yield trial.name, kernel.head_dim(trial.dims), trial.scenario
    for point in kernel.selected:
        yield "selected point", point.head_dim, _short_scenario(point)


def _short_scenario(point: Point) -> Scenario:
    return Scenario(SHORT_LENGTHS[point.op], layout=point.page or "packed", causal=True)


def check_misses(implementation: str, device: str) -> Outcome:
    """Each valid point that no kernel serves raises, with a selector that would add it."""
    kernels = [kernel for kernel in built_kernels() if kernel.implementation == implementation]
    backend, served = kernels[0].backend, {FAMILY.fold(kernel.point) for kernel in kernels}
    points = [
        replace(point, page=16) if point.op == "decode" else point
        for point in FAMILY.points(page=None)
        if not FAMILY.refusal(point, backend) and FAMILY.fold(point) not in served
    ]
    problems = [
        f"{FAMILY.selector([point])}: {problem}"
        for point in points
        if (problem := _wrong_with_miss(point, implementation, device))
    ]
    return Outcome(implementation, "failed" if problems else "passed", len(points), problems)


def _wrong_with_miss(point: Point, implementation: str, device: str) -> str | None:
    call = make_call(_short_scenario(point), point.dtypes, point.head_dim, device)
    try:
        with use_implementation(implementation):
            kernelcut.flash_attn_varlen_func(**call)
    except kernelcut.KernelNotBuiltError as error:
        added = make_plan(FAMILY, Options(error.select)).requested
        return None if point in added else f"the selector {error.select!r} would not add it"
    return f"the manifest has no kernel for it, yet it launched {_C.last_kernels()}"
