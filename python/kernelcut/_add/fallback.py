"""``KERNELCUT_FALLBACK=build``: adds a kernel when a call misses it."""

from __future__ import annotations

import sys
from collections.abc import Sequence

from kernelcut._add import adding, cache
from kernelcut._add.contents import Remedy
from kernelcut._add.recipes import BUSY_CORES
from kernelcut.codegen import KernelNotBuiltError, UserError
from kernelcut.codegen.compile.jobs import job_count
from kernelcut.codegen.plan.planning import Plan


def build_for(miss: KernelNotBuiltError, wider: Exception | None = None) -> None:
    """Adds what a miss asks for, or raises it with the reason why that cannot be done.

    ``wider`` also asks for what the caller will need next, which is added if that takes no longer.
    """
    remedy = vars(miss).get("remedy")
    if remedy is None:
        raise miss
    if _is_capturing(remedy.backend):
        reason = "a graph is being captured: make the same call once before the capture"
        raise _with_reason(miss, reason)
    try:
        plan = _plan(vars(wider or miss).get("remedy", remedy))
        adding.add(plan if _compiles_all_at_once(plan) else _plan(remedy), _announce)
    except (UserError, OSError) as error:
        raise _with_reason(miss, str(error)) from None


def obstacle(miss: KernelNotBuiltError) -> KernelNotBuiltError | None:
    """What ``build_for`` would raise, as far as that is known without compiling."""
    remedy = vars(miss).get("remedy")
    if remedy is None:
        return miss
    try:
        adding.require_able(_plan(remedy))
    except (UserError, OSError) as error:
        return _with_reason(miss, str(error))
    return None


def _plan(remedy: Remedy) -> Plan:
    return adding.plan_of(remedy.select, backends=remedy.backend, archs=remedy.arch or "")


def _compiles_all_at_once(plan: Plan) -> bool:
    cores = sum(BUSY_CORES.get(kernel.backend.name, 1) for kernel in plan.kernels)
    return cores <= job_count(plan.estimate.peak_memory_mb)


def _is_capturing(backend: str) -> bool:
    import torch

    device = {"cuda": torch.cuda, "sycl": torch.xpu}.get(backend)
    if device is None or not device.is_initialized():
        return False
    return bool(
        getattr(device, "is_current_stream_capturing", bool)()
    )  # an older XPU has no graphs


def _announce(names: Sequence[str]) -> None:
    print(
        f"kernelcut: compiling {', '.join(names)} into {cache.root()}", file=sys.stderr, flush=True
    )


def _with_reason(miss: KernelNotBuiltError, reason: str) -> KernelNotBuiltError:
    cause = vars(miss)["cause"]
    advice = str(miss).removeprefix(f"{cause}. ")
    message = f"{cause}, and KERNELCUT_FALLBACK=build cannot compile it: {reason}\n{advice}"
    return KernelNotBuiltError(message, miss.select)
