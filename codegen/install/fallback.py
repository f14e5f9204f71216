"""``<NAME>_FALLBACK=build``: adds a kernel when a call misses it."""

from __future__ import annotations

import sys
from collections.abc import Sequence

from ..compile.jobs import job_count
from ..errors import KernelNotBuiltError, UserError
from ..plan.planning import Plan
from .adding import Adder
from .contents import Remedy, fallback_variable


def build_for(adder: Adder, miss: KernelNotBuiltError, wider: Exception | None) -> None:
    remedy = vars(miss).get("remedy")
    if remedy is None:
        raise miss
    if _is_capturing(remedy.backend):
        reason = "a graph is being captured: make the same call once before the capture"
        raise _with_reason(adder, miss, reason)

    def announce(names: Sequence[str]) -> None:
        library, root = adder.holdings.library.name, adder.holdings.cache.root
        print(f"{library}: compiling {', '.join(names)} into {root}", file=sys.stderr, flush=True)

    try:
        plan = _plan(adder, vars(wider or miss).get("remedy", remedy))
        if wider and not _compiles_all_at_once(plan):
            plan = _plan(adder, remedy)
        adder.add(plan, announce, renew=False)
    except (UserError, OSError) as error:
        raise _with_reason(adder, miss, str(error)) from None


def obstacle(adder: Adder, miss: KernelNotBuiltError) -> KernelNotBuiltError | None:
    remedy = vars(miss).get("remedy")
    if remedy is None:
        return miss
    try:
        plan = _plan(adder, remedy)
        adder.commands(plan, plan.all_kernels)
    except (UserError, OSError) as error:
        return _with_reason(adder, miss, str(error))
    return None


def _plan(adder: Adder, remedy: Remedy) -> Plan:
    return adder.plan(
        {"select": remedy.select, "backends": remedy.backend, "archs": remedy.arch or ""}
    )


def _compiles_all_at_once(plan: Plan) -> bool:
    cores = sum(2 if kernel.backend.threaded else 1 for kernel in plan.kernels)
    return cores <= job_count(plan.estimate.peak_memory_mb)


def _is_capturing(backend: str) -> bool:
    """Loading a kernel would spoil a graph that torch, if the process uses it, is capturing."""
    device = getattr(sys.modules.get("torch"), {"sycl": "xpu"}.get(backend, backend), None)
    capturing = getattr(device, "is_current_stream_capturing", None)
    return bool(device and capturing and device.is_initialized() and capturing())


def _with_reason(adder: Adder, miss: KernelNotBuiltError, reason: str) -> KernelNotBuiltError:
    cause, variable = vars(miss)["cause"], fallback_variable(adder.holdings.library)
    advice = str(miss).removeprefix(f"{cause}. ")
    message = f"{cause}, and {variable}=build cannot compile it: {reason}\n{advice}"
    return KernelNotBuiltError(message, miss.select)
