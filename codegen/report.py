"""A plan as data and as text."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from .family import Kernel
from .plan import Plan
from .selector import group


def contents(plan: Plan) -> dict[str, object]:
    """What ``plan --json`` and the manifest share."""
    library, options = plan.library, plan.options
    return {
        "schema": 1,
        "options": {
            "select": options.select,
            "backends": options.backends,
            "archs": [str(arch) for arch in options.archs],
            **options.settings,
        },
        "targets": {
            name: {"archs": [str(a) for a in target.archs], "ptx": target.ptx and str(target.ptx)}
            for name, target in plan.targets.items()
        },
        "selector": library.selector(plan.requested),
        "requested": [library.fields(point) for point in plan.requested],
        "kernels": [_entry(kernel) for kernel in plan.kernels],
        "always": [_entry(kernel) for kernel in plan.always],
        "pruned": [
            {"rule": rule.name, "kind": rule.kind, "reason": rule.reason, "count": count}
            for rule, count in plan.pruned.items()
        ],
    }


def _entry(kernel: Kernel[Any]) -> dict[str, object]:
    return {
        "name": kernel.name,
        "backend": kernel.implementation.backend,
        "implementation": kernel.implementation.name,
        **kernel.family.describe(kernel),
    }


def as_data(plan: Plan) -> dict[str, object]:
    return {**contents(plan), "estimate": asdict(plan.estimate)}


def as_text(plan: Plan) -> str:
    lines = [f"Selected points: {len(plan.requested)}"]
    for family, points in plan.library.by_family(plan.requested).items():
        lines += _table([[axis.name for axis in family.axes], *group(points, family.axes)])

    counts = []
    for implementation in plan.library.implementations:
        if count := sum(kernel.implementation == implementation for kernel in plan.kernels):
            target = plan.targets.get(implementation.name)
            archs = f"for CUDA arch {', '.join(map(str, target.archs))}" if target else ""
            newer = " and newer" if target and target.ptx else ""
            counts.append([implementation.name, str(count), archs + newer])
    lines += ["", f"Kernels to compile: {len(plan.kernels)}", *_table(counts)]
    if plan.always:
        lines.append(f"In every build: {', '.join(kernel.name for kernel in plan.always)}")

    if plan.pruned:
        rows = [[rule.kind, str(n), rule.name, rule.reason] for rule, n in plan.pruned.items()]
        lines += ["", "Pruned:", *_table(rows)]

    cost = plan.estimate
    summary = (
        f"Estimate: {cost.cpu_seconds} CPU-seconds, {cost.peak_memory_mb} MB in the largest "
        f"compiler process, a binary of {cost.binary_mb} MB"
    )
    return "\n".join([*lines, "", summary])


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
