"""``kernelcut xmx``: verifies the kernels on the matrix engine, and times them beside others."""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from tqdm import tqdm

from kernelcut._bench.measure import measure
from kernelcut._bench.report import Report, render
from kernelcut._ops.attention.workloads.xmx import workload_for
from kernelcut._runtime import sycl
from kernelcut._runtime.devices import local_implementations
from kernelcut._runtime.manifest import INSTALLED
from kernelcut._verify.coverage import check_kernel
from kernelcut.codegen import UserError
from kernelcut.codegen.install.inventory import Built

_USUAL = "op=prefill,decode q=bf16 kv=bf16,e4m3 head_dim=128"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--select",
        default="",
        help="kernels to compile for this run alone "
        f"(default: the install's own XMX kernels, or else {_USUAL})",
    )
    parser.add_argument(
        "--replays", type=int, default=10, help="timings in each median (default: %(default)s)"
    )


def run(args: argparse.Namespace) -> int:
    if args.replays < 1:
        raise UserError(f"--replays must be at least 1; got {args.replays}")
    with ExitStack() as stack:
        kernels = _built_kernels()
        if args.select or not kernels:
            kernels = stack.enter_context(_on_trial(args.select or _USUAL))
        device = local_implementations().get("xmx")
        if device is None:
            raise UserError(sycl.problem() or f"{sycl.devices()[0]} has no matrix engine")
        return 0 if _verify(kernels, device) and _time(kernels, device, args.replays) else 1


def _built_kernels() -> list[Built]:
    return INSTALLED.inventory.matching("implementation=xmx")


@contextmanager
def _on_trial(select: str) -> Iterator[list[Built]]:
    """Compiles kernels into a cache of their own, so that no other process comes to use them."""
    plan = INSTALLED.plan(select, backends="sycl", xmx="on")
    names = {kernel.name for kernel in plan.kernels if kernel.implementation.name == "xmx"}
    if not names:
        raise UserError(
            f"no XMX kernel serves {select}: they are prefill and decode, for fp16 and bf16 "
            "queries, at head dims up to 256"
        )
    with tempfile.TemporaryDirectory() as folder, _setting("KERNELCUT_CACHE", folder):
        INSTALLED.add_planned(
            plan, lambda new: print(f"Kernels to compile: {len(new)}", file=sys.stderr)
        )
        yield [kernel for kernel in _built_kernels() if kernel.name in names]
    INSTALLED.refresh()


@contextmanager
def _setting(variable: str, value: str) -> Iterator[None]:
    before = os.environ.get(variable)
    os.environ[variable] = value
    try:
        yield
    finally:
        del os.environ[variable]
        os.environ.update({} if before is None else {variable: before})


def _verify(kernels: Sequence[Built], device: str) -> bool:
    if device != "cpu":
        return _all_pass(kernels, device, sycl.devices()[0])
    print("torch sees no Intel GPU, so the matrix engine is emulated. Its times mean nothing.")
    verdicts = []
    for lanes in ("8", "16"):
        with _setting("KERNELCUT_EMULATED_LANES", lanes):
            verdicts.append(_all_pass(kernels, device, f"an emulation of {lanes} lanes"))
    return all(verdicts)


def _all_pass(kernels: Sequence[Built], device: str, place: str) -> bool:
    progress = tqdm(kernels, desc="verify", unit="kernel", leave=False, disable=None)
    outcomes = [check_kernel(kernel, device) for kernel in progress]
    for outcome in outcomes:
        for problem in outcome.problems:
            print(f"FAILED {outcome.name}: {problem}")
    passed = sum(outcome.status == "passed" for outcome in outcomes)
    calls = sum(outcome.calls for outcome in outcomes)
    print(f"On {place}, {passed} of {len(outcomes)} XMX kernels passed, in {calls} calls.")
    return passed == len(outcomes)


def _time(kernels: Sequence[Built], device: str, replays: int) -> bool:
    workloads = [workload_for(each.point, f"X{n}", device) for n, each in enumerate(kernels, 1)]
    progress = tqdm(workloads, unit="workload", leave=False, disable=None)
    results = [measure(workload, list(workload.peers), replays) for workload in progress]
    machine = {"SYCL": sycl.devices()[0], "torch": str(torch.__version__)}
    print(f"\n{render(Report(machine, replays, results))}")
    return all(result.status == "ok" for result in results)
