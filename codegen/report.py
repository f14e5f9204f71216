"""A plan as data and as text."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict

from .family import P
from .plan import Plan
from .selector import group


def contents(plan: Plan[P]) -> dict[str, object]:
    """What ``plan --json`` and the manifest share."""
    family, options = plan.family, plan.options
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
        "selector": family.selector(plan.requested),
        "requested": [family.fields(point) for point in plan.requested],
        "kernels": [
            {
                "name": kernel.name,
                "backend": kernel.implementation.backend,
                "implementation": kernel.implementation.name,
                **family.describe(kernel),
            }
            for kernel in plan.kernels
        ],
        "pruned": [
            {"rule": rule.name, "kind": rule.kind, "reason": rule.reason, "count": count}
            for rule, count in plan.pruned.items()
        ],
    }


def as_data(plan: Plan[P]) -> dict[str, object]:
    return {**contents(plan), "estimate": asdict(plan.estimate)}


def as_text(plan: Plan[P]) -> str:
    axes = plan.family.axes
    lines = [f"Selected points: {len(plan.requested)}"]
    lines += _table([[axis.name for axis in axes], *group(plan.requested, axes)])

    counts = []
    for implementation in plan.family.implementations:
        if count := sum(kernel.implementation == implementation for kernel in plan.kernels):
            target = plan.targets.get(implementation.name)
            archs = f"for CUDA arch {', '.join(map(str, target.archs))}" if target else ""
            newer = " and newer" if target and target.ptx else ""
            counts.append([implementation.name, str(count), archs + newer])
    lines += ["", f"Kernels to compile: {len(plan.kernels)}", *_table(counts)]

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
