"""Works out which kernels of a selection an install lacks, and compiles those."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from kernelcut._add import cache, sources
from kernelcut._add.compilation import Unit, compile_units
from kernelcut._add.recipes import Recipe, recipe_for
from kernelcut._runtime import manifest
from kernelcut.codegen import UserError
from kernelcut.codegen.compile.backends import cuda_toolkit
from kernelcut.codegen.compile.jobs import job_count
from kernelcut.codegen.declare.family import Kernel
from kernelcut.codegen.emit import writer
from kernelcut.codegen.families import LIBRARY
from kernelcut.codegen.plan import report
from kernelcut.codegen.plan.planning import Plan, Unit as PlannedUnit, make_plan
from kernelcut.codegen.select import config
from kernelcut.codegen.select.options import load_file, resolve


def plan_of(
    select: str,
    model: str = "",
    file: str = "",
    fp8: str = "",
    backends: str = "",
    archs: str = "",
    xmx: str = "",
) -> Plan:
    """The build options of the environment play no part: they were meant for pip."""
    built = manifest.inventory().manifest
    if not (select or model or file):
        select = built["selector"]
    defaults = {
        "fp8": "auto",
        "backends": ",".join(built["options"]["backends"]),
        "archs": ""
        if archs
        else ";".join([*built["options"]["archs"], cuda_toolkit.present_gpus()]),
    }
    keeps_xmx = "sycl" in (backends or defaults["backends"]).lower()
    defaults["xmx"] = built["options"]["xmx"] if keeps_xmx else "off"
    if file:
        settings = load_file(config.find(file, LIBRARY.presets), LIBRARY)
        defaults = {name: text for name, text in defaults.items() if not settings.items(name)}
    given = {"config": file or "none", "fp8": fp8, "backends": backends, "archs": archs, "xmx": xmx}
    options = resolve(defaults | {name: text for name, text in given.items() if text}, LIBRARY)
    options = replace(options, select=select, settings={**options.settings, "model": model})
    return make_plan(LIBRARY, options)


def add(plan: Plan, announce: Callable[[Sequence[str]], None], renew: bool = False) -> list[str]:
    """Gives the names of the kernels that this very process compiled.

    With ``renew``, kernels that another compiler or other flags added are compiled again.
    """
    if not _candidates(plan, renew):
        return []
    recipes = require_able(plan)
    try:
        with cache.locked(), cache.scratch() as scratch:
            # Whoever had the lock before may have compiled the same kernels.
            kernels = {kernel.name: kernel for kernel in _candidates(plan, renew)}
            units = _write_units(plan, list(kernels.values()), recipes, scratch)
            units = [unit for unit in units if not _is_current(kernels[unit.name], unit)]
            if units:
                announce([unit.name for unit in units])
                jobs = job_count(plan.estimate.peak_memory_mb)
                compile_units(units, scratch, jobs, _publisher(plan))
    except OSError as error:
        raise UserError(
            f"cannot write to {cache.root()} ({error.strerror or error}): set KERNELCUT_CACHE to "
            "a folder of your own that has room"
        ) from None
    finally:
        manifest.refresh()
    return [unit.name for unit in units]


def require_able(plan: Plan) -> dict[str, Recipe]:
    """The recipe of each backend. Raises UserError if something rules out a build."""
    sources.require_matching_extension()
    cache.require_trusted()
    compilers = plan.options.compilers
    return {name: recipe_for(name, compilers.get(name)) for name in plan.options.backends}


def _candidates(plan: Plan, renew: bool) -> list[Kernel[Any]]:
    manifest.refresh()
    added = manifest.inventory().added if renew else {}
    return [kernel for kernel in plan.all_kernels if not _is_built(kernel) or kernel.name in added]


def _is_built(kernel: Kernel[Any]) -> bool:
    """For every GPU of the plan."""
    built = manifest.inventory().kernels.get(kernel.name)
    if built is None or not manifest.admit(kernel.name):
        return False
    return all(map(built.runs_on, kernel.target.archs))


def _is_current(kernel: Kernel[Any], unit: Unit) -> bool:
    if not _is_built(kernel):
        return False
    record = manifest.inventory().added[kernel.name]
    # To compile it for other archs could take it from a GPU that it serves now.
    return record.key == unit.key or record.target != _target_of(kernel)


def _target_of(kernel: Kernel[Any]) -> dict[str, object] | None:
    return kernel.target.as_data() if kernel.target.archs else None


def _write_units(
    plan: Plan, kernels: Sequence[Kernel[Any]], recipes: dict[str, Recipe], scratch: Path
) -> list[Unit]:
    """Each kernel gets a unit to itself, so that it can be added and removed alone."""
    files, units = writer.render_headers(plan), []
    for kernel in kernels:
        own, backend = PlannedUnit(kernel.name, [kernel]), kernel.backend
        files[own.file] = writer.render_unit(plan, own)
        flags = [*backend.flags, *own.flags]
        units.append(
            Unit(kernel.name, backend.name, scratch / own.file, flags, recipes[backend.name])
        )
    writer.write(files, scratch)
    return units


def _publisher(plan: Plan) -> Callable[[Unit, Path], None]:
    contents: dict[str, Any] = report.contents(plan)
    entries = {entry["name"]: entry for entry in (*contents["kernels"], *contents["always"])}
    kernels = {kernel.name: kernel for kernel in plan.all_kernels}

    def publish(unit: Unit, library: Path) -> None:
        cache.require_same_sources()
        entry, data = entries[unit.name], library.read_bytes()
        earlier = manifest.inventory().added.get(unit.name)
        points = [
            *kernels[unit.name].requested,
            *map(LIBRARY.point_of, earlier.requested if earlier else ()),
        ]
        record = cache.Record(
            entry,
            [LIBRARY.fields(point) for point in LIBRARY.ordered(points)],
            _target_of(kernels[unit.name]),
            unit.recipe.compiler,
            unit.key,
            len(data),
            sources.digest(data),
        )
        cache.publish(record, library)

    return publish
