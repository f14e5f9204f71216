"""``kernelcut verify``: the dispatch-coverage check of this install."""

from __future__ import annotations

import argparse
import json
import sys
from collections import Counter
from dataclasses import asdict

from tqdm import tqdm

from kernelcut._runtime.devices import BACKENDS, local_implementations
from kernelcut._runtime.manifest import INSTALLED
from kernelcut._verify.coverage import (
    Outcome,
    check_kernel,
    check_misses,
    choose_kernels,
    device_is_usable,
)
from kernelcut.codegen.install.inventory import Built


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--select", default="", help="only the kernels that a selector matches")
    parser.add_argument(
        "--kernel",
        default="",
        metavar="PATTERNS",
        help="only kernels whose name holds one of these, such as 'prefill_sm90,decode*d128'",
    )
    parser.add_argument("--backend", choices=BACKENDS, help="only the kernels of one backend")
    parser.add_argument("--verbose", action="store_true", help="name each call before it runs")
    parser.add_argument("--json", action="store_true", help="print the outcomes as JSON")


def run(args: argparse.Namespace) -> int:
    with INSTALLED.frozen():  # or a kernel that another process adds would pass for a wrong one
        return _verify(args)


def _verify(args: argparse.Namespace) -> int:
    kernels = choose_kernels(args.select, args.kernel, args.backend)
    devices = local_implementations()
    outcomes = _check_kernels(kernels, devices, args.verbose)
    misses = [
        check_misses(name, device)
        for name, device in devices.items()
        if any(kernel.implementation.name == name for kernel in kernels)
        and device_is_usable(device)
    ]
    counts = Counter(outcome.status for outcome in outcomes)
    problems = [problem for outcome in (*outcomes, *misses) for problem in outcome.problems]
    ran_nothing = bool(outcomes) and counts["not run"] == len(outcomes)
    ok = not problems and not ran_nothing

    if args.json:
        report = {
            "schema": 1,
            "ok": ok,
            "kernels": [asdict(outcome) for outcome in outcomes],
            "unserved": [asdict(outcome) for outcome in misses],
        }
        print(json.dumps(report))
    else:
        print(_summary(outcomes, misses))
    if ran_nothing:
        print("error: this machine can run none of these kernels", file=sys.stderr)
    return 0 if ok else 1


def _check_kernels(kernels: list[Built], devices: dict[str, str], verbose: bool) -> list[Outcome]:
    def say(line: str) -> None:
        tqdm.write(line, file=sys.stderr)
        sys.stderr.flush()

    outcomes = [
        Outcome(kernel.name, "not run", reason=f"no device here runs {kernel.implementation.name}")
        for kernel in kernels
        if kernel.implementation.name not in devices
    ]
    runnable = [kernel for kernel in kernels if kernel.implementation.name in devices]
    interval = 0.1 if sys.stderr.isatty() else 10  # a log keeps every refresh
    for kernel in tqdm(runnable, desc="verify", unit="kernel", mininterval=interval):
        device = devices[kernel.implementation.name]
        if not device_is_usable(device):
            outcomes.append(Outcome(kernel.name, "not run", reason=f"a fault has stopped {device}"))
            continue
        outcomes.append(check_kernel(kernel, device, say if verbose else lambda _: None))
        for problem in outcomes[-1].problems:
            say(f"FAILED {kernel.name}: {problem}")
    return outcomes


def _summary(outcomes: list[Outcome], misses: list[Outcome]) -> str:
    counts = Counter(outcome.status for outcome in outcomes)
    lines = [f"FAILED {outcome.name}" for outcome in outcomes if outcome.status == "failed"]
    lines += [f"FAILED {miss.name}: {problem}" for miss in misses for problem in miss.problems]
    reasons = Counter(outcome.reason for outcome in outcomes if outcome.status == "not run")
    lines += [f"{count} kernels not run: {reason}" for reason, count in reasons.items()]
    untried = Counter(reason for outcome in outcomes for reason in outcome.untried)
    lines += [f"{count} kernels not tried in full: {reason}" for reason, count in untried.items()]
    lines.append(
        f"Kernels: {counts['passed']} passed, {counts['failed']} failed, {counts['not run']} not "
        f"run, in {sum(outcome.calls for outcome in outcomes)} calls. "
        f"Unserved points tried: {sum(miss.calls for miss in misses)}."
    )
    return "\n".join(lines)
