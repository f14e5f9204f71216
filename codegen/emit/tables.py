"""The variables of the dispatch tables' templates."""

from __future__ import annotations

import json
import shlex
from collections.abc import Mapping
from typing import Any

from ..declare.axis import Enum
from ..declare.family import Source
from ..plan.planning import Plan
from ..select.rebuilding import options_for
from .picks import rows_of
from .proof import prove
from .table import Table

# It has a space, so that a shell would quote it as it must the selector that takes its place.
_MISSING = "<the missing point>"


def header_sources(plan: Plan) -> dict[str, Source]:
    """They do not depend on the selection."""
    library, variables = plan.library, _variables(plan)
    return {
        **{name: each for f in library.families for name, each in f.headers().items()},
        f"{library.name}_enums.h": Source("enums.h.j2", variables),
        f"{library.name}_tables.h": Source("tables.h.j2", variables),
    }


def table_source(plan: Plan, manifest: Mapping[str, Any]) -> Source:
    text = json.dumps(manifest, separators=(",", ":"))
    variables = _variables(plan)
    for table in variables["tables"]:
        prove(table)
    variables["picks"] = {f.name: rows_of(plan, f) for f in plan.library.families if f.tuning}
    variables |= {"manifest": text, "remedies": _remedies(plan, manifest)}
    return Source("tables.cpp.j2", variables)


def _variables(plan: Plan) -> dict[str, Any]:
    library = plan.library
    shared = dict.fromkeys(a.enum for f in library.families for a in f.axes if a.enum)
    return {
        "library": library,
        "enums": [Enum("Implementation", tuple(library.implementation_names)), *shared],
        "tables": [
            Table(
                family, [k for k in plan.all_kernels if k.family is family], library.implementations
            )
            for family in library.families
        ],
    }


def _remedies(plan: Plan, manifest: Mapping[str, Any]) -> list[tuple[str, str | None]]:
    """For each implementation, how a miss ends: the text before its selector, and after it."""
    library, remedies = plan.library, []
    for each in library.implementations:
        arch = None if each.name in plan.targets else library.arch_for(each)
        options = options_for(manifest, _MISSING, each.backend, arch and str(arch))
        if library.rebuild:
            text = f"run:\n  {library.rebuild(options)}"
        else:
            prefix = library.name.upper()
            variables = (f"{prefix}_{k.upper()}={shlex.quote(v)}" for k, v in options.items())
            text = f"build again with:\n  {' '.join(variables)}"
        before, _, after = text.partition(_MISSING)
        remedies.append((before, after if _MISSING in text else None))
    return remedies
