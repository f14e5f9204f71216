"""Plans the candidates of a selection, and builds them with their benchmark."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..compile.objects import build_library
from ..declare.family import Kernel, Source
from ..declare.library import Library
from ..declare.option import Options
from ..emit import writer
from ..emit.generation import SourceFile, source_of
from ..emit.table import Table
from ..errors import UserError
from ..plan.planning import Plan, Unit, plan_selection
from ..plan.tuned import Tuned
from ..select.selection import Selection, select


def plan_candidates(library: Library, options: Options) -> Plan:
    """A term that names a tuned axis says which they are. For any other, they are all."""
    for backend in options.backends:
        if len(archs := library.archs_of(backend, options)) > 1:
            raise UserError(
                f"tune times the one {backend} device of this machine, but archs is "
                f"{', '.join(map(str, archs))}: name its arch, or leave {backend} out of backends"
            )
    selection = select(library, options)

    def candidates(point: Any) -> Iterator[Any]:
        family = library.family_of(point)
        for values in [{}] if point in selection.pinned else family.candidates:
            each = replace(point, **values)
            if library.share(family, family.implementing(each), options):
                yield each

    tuned = (point for point in selection.origins if library.family_of(point).tuning)
    points = library.ordered(c for p in tuned for c in candidates(p) if not selection.excludes(c))
    if not points:
        raise UserError("the selection has no point of a family with a tuning")
    return plan_selection(library, options, Selection({p: [] for p in points}, {}, {}), Tuned())


def build_bench(plan: Plan, kernels: Sequence[Kernel[Any]], folder: Path) -> Path:
    """For one family and implementation. Each has its own unit, as some may not compile."""
    library, family = plan.library, kernels[0].family
    assert family.tuning
    units = [Unit(kernel.name, [kernel]) for kernel in kernels]
    bench = Unit(f"{library.name}_bench", kernels[:1])  # compiled as a kernel is
    table = Table(family, kernels, library.implementations)
    files = {unit.file: writer.render_unit(plan, unit) for unit in units}
    files[bench.file] = writer.text_of(
        library, Source("bench.cpp.j2", {"library": library, "table": table})
    )
    writer.write({**writer.render_headers(plan), **files}, folder)

    candidates = [source_of(plan, unit, folder / unit.file) for unit in units]
    shared = [SourceFile(library.templates / path, []) for path in family.tuning.sources]
    program = folder / "bench.so"
    build_library(
        [source_of(plan, bench, folder / bench.file), *shared, *candidates],
        program,
        [library.templates / path for path in (*family.tuning.include_dirs, "")],
        family.tuning.flags,
        optional=candidates,
    )
    return program
