"""``kernelcut bench``: kernelcut's speed, as ratios to peers that are timed in the same run."""

import argparse
import json
import sys
from collections.abc import Collection
from contextlib import redirect_stdout
from dataclasses import asdict

from kernelcut._bench.report import YARDSTICK, Report, render
from kernelcut._bench.workloads import WORKLOADS
from kernelcut.codegen import UserError

PEERS = ("sdpa", "fa2", "cudnn", "fa3", "flashinfer", YARDSTICK)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--workloads",
        nargs="+",
        metavar="NAME",
        help=f"any of {', '.join(WORKLOADS)}, or a letter for all that start with it "
        "(default: the GPU's if there is one, else the CPU's, which are C)",
    )
    parser.add_argument(
        "--peers",
        nargs="*",
        default=PEERS,
        metavar="NAME",
        help=f"any of {', '.join(PEERS)} (default: all that are installed); "
        "flashinfer compiles for minutes on first use",
    )
    parser.add_argument(
        "--replays", type=int, default=30, help="timings in each median (default: %(default)s)"
    )
    parser.add_argument("--json", action="store_true", help="print the results as JSON")


def _chosen(option: str, words: list[str], names: Collection[str]) -> list[str]:
    chosen: list[str] = []
    for word in " ".join(words).replace(",", " ").split():
        spelt = word.lower()
        matches = [
            n for n in names if spelt == n.lower() or (n.isupper() and spelt == n[0].lower())
        ]
        if not matches:
            raise UserError(f"{option} takes any of {', '.join(names)}; got {word!r}")
        chosen += matches
    return list(dict.fromkeys(chosen))


def run(args: argparse.Namespace) -> int:
    names = _chosen("--workloads", args.workloads or [], WORKLOADS)
    peers = _chosen("--peers", args.peers, PEERS)
    if args.replays < 1:
        raise UserError(f"--replays must be at least 1; got {args.replays}")

    from tqdm import tqdm

    from kernelcut._bench import machine
    from kernelcut._bench.measure import measure

    device = machine.default_device()
    workloads = [WORKLOADS[name] for name in names]
    workloads = workloads or [each for each in WORKLOADS.values() if each.device == device]
    if device == "cpu" and (on_gpu := [each.name for each in workloads if each.device == "cuda"]):
        raise UserError(f"torch sees no GPU, which these workloads need: {', '.join(on_gpu)}")

    with redirect_stdout(sys.stderr):  # peers print as they compile
        progress = tqdm(workloads, unit="workload", leave=False, disable=None)
        results = [measure(workload, peers, args.replays) for workload in progress]
    report = Report(machine.describe(workloads), args.replays, results)
    print(json.dumps(asdict(report), indent=2) if args.json else render(report))
    return int(any(result.status == "failed" for result in results))
