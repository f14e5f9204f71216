"""kernelcut's own kernels. Each module here that has a ``FAMILY`` is one of them."""

from __future__ import annotations

import pkgutil
from importlib import import_module
from pathlib import Path

from ..library import Library
from . import attention, costs, fp8, import_conf, models

_MODULES = [import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__)]

LIBRARY = Library(
    "kernelcut",
    # Attention is first, since a term that names no op is for it.
    tuple(dict.fromkeys(m.FAMILY for m in (attention, *_MODULES) if hasattr(m, "FAMILY"))),
    # Beside this generator, both in a checkout and once installed.
    Path(__file__).parents[2] / "templates",
    options=(
        models.OPTION,
        fp8.OPTION,
    ),
    terms=models.terms,
    presets=Path(__file__).parent / "presets",
    commands=(import_conf.COMMAND,),
    base_cost=costs.BASE,
    backend_costs=costs.BACKENDS,
)
