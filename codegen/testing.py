"""Dispatch coverage: a library's manifest, tables and errors must tell one story."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .errors import KernelNotBuiltError
from .inventory import Inventory
from .library import Library
from .options import Options
from .plan import make_plan


def check_dispatch(built: Inventory, implementation: str, call: Callable[[Any], str]) -> None:
    """For a test. ``call(point)`` makes a real call, and returns the name of the kernel that ran.

    Each selected point must reach its own kernel, and each kernel must be reached. Any other point
    must raise: ValueError with the rule that refuses it, or else a miss whose selector adds it.
    """
    __tracebackhide__ = True
    library = built.library
    (backend,) = (each.backend for each in library.implementations if each.name == implementation)
    selected = set(built.requested)
    problems, reached = [], set()
    for point in library.ordered([*selected, *(p for f in library.families for p in f.points())]):
        family = library.family_of(point)
        rule = family.refusal(point, backend)
        kernel = None if rule else built.kernel(point, implementation)
        try:
            name = call(point)
        except KernelNotBuiltError as error:
            wrongly = rule or point in selected or family.always
            problem = f"raised {error!r}" if wrongly else wrong_with_hint(library, point, error)
        except ValueError as error:
            problem = None if rule and rule.name in str(error) else f"raised {error!r}"
        else:
            reached.add(name)
            problem = None if kernel and name == kernel.name else f"ran {name}"
        if problem:
            problems.append(f"{library.selector([point])}: {problem}")
    own = [k.name for k in built.kernels.values() if k.implementation.name == implementation]
    problems += [f"no call reached {name}" for name in own if name not in reached]
    if not own:
        problems.append(f"no kernel is built for {implementation}")
    if problems:
        raise AssertionError("\n".join(problems))


def wrong_with_hint(library: Library, point: Any, miss: KernelNotBuiltError) -> str | None:
    added = make_plan(library, Options(miss.select, library.backends)).requested
    return None if point in added else f"the selector {miss.select!r} would not add it"
