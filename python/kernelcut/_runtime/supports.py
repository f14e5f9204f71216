"""Asking whether a call would be served, without making it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from kernelcut._runtime.devices import locate
from kernelcut._runtime.errors import KernelNotBuiltError
from kernelcut._runtime.manifest import INSTALLED
from kernelcut._runtime.routing import current_router, why_not
from kernelcut.codegen import Family
from kernelcut.codegen.families import LIBRARY
from kernelcut.codegen.families.attention import FAMILY as ATTENTION
from kernelcut.codegen.families.records import RecordedFamily

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Support:
    """True when the call would run. ``select`` is what a build lacks for it, if anything."""

    served: bool
    reason: str
    select: str | None = None
    kernels: tuple[str, ...] = ()  # that would run, one for each op
    passed_over: Mapping[str, str] = field(default_factory=dict, hash=False)

    def __bool__(self) -> bool:
        return self.served


def supports(
    *,
    op: str | None = None,
    q: str | torch.dtype | None = None,
    kv: str | torch.dtype | None = None,
    o: str | torch.dtype | None = None,
    head_dim: int | str | tuple[int, int] | None = None,
    page: int | None = None,
    device: str | int | torch.device | None = None,
    **features: object,
) -> Support:
    """Whether this install serves a call, with which kernel, and why better ones are passed over.

    ``op=None`` asks about prefill and decode, and ``page=None`` about contiguous KV. The default
    device is that of the backend in force, else the current GPU, else the CPU. ``features`` are
    arguments of the call, such as ``softcap=30.0``, and True may stand for a tensor.
    """
    ops = ATTENTION.ops if op is None else [LIBRARY.axes[0].parse(str(op).lower())]
    family = LIBRARY.family_of_op(ops[0])
    if family is ATTENTION and (q is None or head_dim is None):
        raise TypeError("supports() needs q and head_dim to answer about attention")
    points = [
        family.make_point(op=each, q=q, kv=kv, o=o, head_dim=head_dim, page=page) for each in ops
    ]
    # A call with a block table always has its lengths in seqused_k.
    paged = {"seqused_k": True} if page is not None and family is ATTENTION else {}
    used = _used_features(family, {**features, **paged})
    if "q_v" in used:
        points = [_with_q_v(point) for point in points]

    router = current_router.get()
    place = locate(device, router.backend)
    try:
        target = router.device(*place)
    except ValueError as conflict:
        return Support(False, str(conflict))
    decisions = {point: router.decide(point, used, target) for point in points}
    if not all(each.kernel for each in decisions.values()) and INSTALLED.refresh():
        decisions = {point: router.decide(point, used, target) for point in points}
    kernels = tuple(each.kernel.name for each in decisions.values() if each.kernel)
    passed_over = {k: why for each in decisions.values() for k, why in each.passed_over.items()}
    missing = [point for point, each in decisions.items() if not each.kernel]
    if not missing:
        try:
            target.prepare()
        except RuntimeError as problem:
            return Support(False, str(problem))
        reason = f"served by {', '.join(kernels)}{why_not(passed_over)}"
        return Support(True, reason, None, kernels, passed_over)

    error = router.error(missing, used, target, decisions[missing[0]].passed_over)
    if not isinstance(error, KernelNotBuiltError):
        return Support(False, str(error), None, kernels, passed_over)
    if router.switches.build:
        hindrance = INSTALLED.obstacle(error)
        reason = str(hindrance or f"served once KERNELCUT_FALLBACK=build has added {error.select}")
        return Support(not hindrance, reason, error.select, kernels, passed_over)
    falls_back = router.switches.fallback
    reason = f"served by the slow reference: {error}" if falls_back else str(error)
    return Support(falls_back, reason, error.select, kernels, passed_over)


def _with_q_v(point: Any) -> Any:
    """Its kernel scores the dims of q and q_v together. A qk above v already counts both."""
    qk, v = point.head_dim
    return replace(point, head_dim=(qk + v, v)) if qk <= v else point


def _used_features(family: Family[Any], given: Mapping[str, object]) -> frozenset[str]:
    assert isinstance(family, RecordedFamily)
    declared = {feature.name: feature for feature in family.accepted_features}
    for name in given.keys() - declared.keys():
        choices = ", ".join(declared) or "none"
        raise TypeError(f"{name} is not a feature of {family.name}, which has {choices}")
    return frozenset(name for name, value in given.items() if declared[name].used(value))
