"""kernelcut's own kernels. Each op has a folder that declares its ``FAMILY``."""

from __future__ import annotations

from pathlib import Path

from .. import Library
from . import attention, cache, fp8, indexer, merge, plan, sparse, xmx
from ._sources import import_conf, models

LIBRARY = Library(
    "kernelcut",
    tuple(op.FAMILY for op in (attention, cache, indexer, merge, plan, sparse)),
    # Beside this generator, both in a checkout and once installed.
    Path(__file__).parents[2] / "templates",
    options=(
        models.OPTION,
        fp8.OPTION,
        xmx.OPTION,
    ),
    default_ops=attention.FAMILY.ops,
    terms=models.terms,
    presets=Path(__file__).parent / "_sources/presets",
    commands=(import_conf.COMMAND,),
    costs=Path(__file__).with_name("costs.json"),
)
