"""A plan as data and as text."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from ..declare.family import Family, Kernel
from ..declare.grouping import group, merge_rows
from ..select.rebuilding import kept_options, selector_of
from ..select.winners import path_of
from .planning import Plan

_MOST_SOURCES = 12  # a recording can have hundreds


def contents(plan: Plan) -> dict[str, object]:
    """What ``plan --json`` and the manifest share."""
    library, options = plan.library, plan.options
    return {
        "schema": 1,
        "library": library.name,
        "options": {
            "select": options.select,
            "config": str(options.file.path) if options.file else "",
            "backends": options.backends,
            "archs": [str(arch) for arch in options.archs],
            **options.settings,
        },
        "kept": kept_options(library, options),
        "targets": {name: target.as_data() for name, target in plan.targets.items()},
        "selector": selector_of(library, plan.selection),
        "requested": [library.fields(point) for point in plan.requested],
        "kernels": [_entry(plan, kernel) for kernel in plan.kernels],
        "always": [_entry(plan, kernel) for kernel in plan.always],
        "pruned": [
            {"rule": rule.name, "kind": rule.kind, "reason": rule.reason, "count": count}
            for rule, count in plan.pruned.items()
        ],
    }


def _entry(plan: Plan, kernel: Kernel[Any]) -> dict[str, object]:
    target = kernel.target.as_data()
    is_usual = target == plan.targets.get(kernel.implementation.name, kernel.target).as_data()
    return {
        "name": kernel.name,
        "backend": kernel.implementation.backend,
        "implementation": kernel.implementation.name,
        **kernel.family.describe(kernel),
        **({} if is_usual else {"target": target}),
    }


def as_data(plan: Plan) -> dict[str, object]:
    sources = [
        {"origin": origin, "count": len(points), "selector": plan.library.selector(points)}
        for origin, points in plan.selection.sources.items()
    ]
    return {**contents(plan), "sources": sources, "estimate": asdict(plan.estimate)}


def as_text(plan: Plan) -> str:
    lines = [f"Selected points: {len(plan.requested)}"]
    by_axes: dict[tuple[str, ...], list[list[str]]] = defaultdict(list)
    for family, points in plan.library.by_family(plan.requested).items():
        by_axes[tuple(axis.name for axis in family.axes)] += group(points, family.axes)
    for head, rows in by_axes.items():
        lines += table([head, *rows])

    sources = [[str(len(points)), origin] for origin, points in plan.selection.sources.items()]
    if len(sources) > _MOST_SOURCES:
        sources[_MOST_SOURCES - 1 :] = [["", f"and {len(sources) - _MOST_SOURCES + 1} more"]]
    lines += ["", "Selected by:", *table(sources)]

    lines += ["", f"Kernels to compile: {len(plan.kernels)}", *table(_counts(plan))]
    if len(plan.units) < len(plan.all_kernels):
        lines.append(f"Units, which kernels share: {len(plan.units)}")
    for family in plan.library.families:
        if own := [kernel for kernel in plan.kernels if kernel.family is family]:
            lines += ["", *table(_matrix(family, own))]
    if plan.always:
        lines += ["", f"In every build: {', '.join(kernel.name for kernel in plan.always)}"]

    if count := len(plan.tuned.winners):
        lines += ["", f"Tuned points: {count}, from {path_of(plan.library, plan.options)}"]

    if plan.pruned:
        rows = [[rule.kind, str(n), rule.name, rule.reason] for rule, n in plan.pruned.items()]
        lines += ["", "Pruned:", *table(rows)]

    cost = plan.estimate
    summary = (
        f"Estimate: {cost.cpu_seconds} CPU-seconds, {cost.peak_memory_mb} MB in the largest "
        f"compiler process, a binary of {cost.binary_mb} MB"
    )
    return "\n".join([*lines, "", summary])


def _counts(plan: Plan) -> list[list[str]]:
    counts: Counter[tuple[str, str]] = Counter()
    for kernel in plan.kernels:
        own, target = kernel.implementation, kernel.target
        archs = f"for {own.backend.upper()} arch {', '.join(map(str, target.archs))}"
        counts[own.name, archs * bool(target.archs) + " and newer" * bool(target.ptx)] += 1
    return [[name, str(count), archs] for (name, archs), count in counts.items()]


def _matrix(family: Family[Any], kernels: Sequence[Kernel[Any]]) -> list[list[str]]:
    """An x for each kernel, with the values of one size across, and the other axes down."""
    points = family.ordered(kernel.point for kernel in kernels)
    axes = [a for a in family.axes if any(getattr(p, a.name) is not None for p in points)]
    across = next((axis for axis in axes if axis.is_numeric), axes[-1])
    down = [axis for axis in axes if axis is not across]
    columns = sorted({getattr(point, across.name) for point in points}, key=across.encode)

    built: dict[Any, list[str]] = {point: [] for point in points}
    for kernel in kernels:
        built[kernel.point].append(kernel.implementation.name)
    rows: dict[tuple[str, ...], list[str]] = {}
    for point, implementations in built.items():
        row = (*(a.format(getattr(point, a.name)) for a in down), ",".join(implementations))
        marks = rows.setdefault(row, ["."] * len(columns))
        marks[columns.index(getattr(point, across.name))] = "x"
    head = [*(axis.name for axis in down), "for", f"{across.name}:", *map(across.format, columns)]
    return [head, *merge_rows([(*row, "", *marks) for row, marks in rows.items()], len(down))]


def table(rows: Sequence[Sequence[str]], indent: str = "  ") -> list[str]:
    """Lines whose columns are aligned."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [indent + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
