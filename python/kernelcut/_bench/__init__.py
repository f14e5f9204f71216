"""``kernelcut bench``: kernelcut's speed, as ratios to peers that are timed in the same run."""

import argparse
import json
import statistics
import sys
from collections.abc import Collection
from contextlib import redirect_stdout
from dataclasses import asdict
from typing import TYPE_CHECKING

from kernelcut._bench.report import CEILINGS, Report, Result, Sweep, render
from kernelcut.codegen import UserError
from kernelcut.codegen.plan.report import table

if TYPE_CHECKING:
    from kernelcut._bench.workload import Workload

_SWEEP_BATCHES = 200


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--list", action="store_true", help="show the workloads and their peers")
    which = parser.add_mutually_exclusive_group()
    which.add_argument(
        "--workloads",
        nargs="+",
        metavar="NAME",
        help="ids such as P1, or a letter for all that start with it "
        "(default: the GPU's if there is one, else the CPU's)",
    )
    which.add_argument(
        "--sweep",
        action="store_true",
        help="time a seeded draw of serving batches, each against the best peer that takes it",
    )
    parser.add_argument("--seed", type=int, help="of the sweep (default: 0)")
    parser.add_argument("--batches", type=int, help=f"in the sweep (default: {_SWEEP_BATCHES})")
    parser.add_argument(
        "--peers",
        nargs="*",
        metavar="NAME",
        help=f"peers such as fa3, and the ceilings {', '.join(CEILINGS)} "
        "(default: all that are installed); flashinfer compiles for minutes on first use",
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


def _listing(workloads: list["Workload"], as_json: bool) -> str:
    if as_json:
        rows = [
            {"workload": w.name, "title": w.title, "device": w.device, "peers": w.peers}
            for w in workloads
        ]
        return json.dumps(rows, indent=2)
    listed = [(w.name, w.device, w.title, " ".join(w.peers)) for w in workloads]
    return "\n".join(table(listed, indent=""))


def _sweep(args: argparse.Namespace) -> list["Workload"]:
    from kernelcut._ops.attention.workloads import sweep

    if not args.sweep:
        if args.seed is not None or args.batches is not None:
            raise UserError("--seed and --batches need --sweep")
        return []
    batches = _SWEEP_BATCHES if args.batches is None else args.batches
    if batches < 1:
        raise UserError(f"--batches must be at least 1; got {batches}")
    return list(sweep.draw(args.seed or 0, batches))


def _summary(seed: int, results: list[Result]) -> Sweep | None:
    ratios = [result.ratio for result in results if result.ratio and result.status == "ok"]
    if not ratios:
        return None
    return Sweep(seed, len(ratios), statistics.geometric_mean(ratios), min(ratios), max(ratios))


def run(args: argparse.Namespace) -> int:
    from tqdm import tqdm

    from kernelcut._bench import machine, suites
    from kernelcut._bench.measure import measure

    known = suites.workloads()
    workloads = [known[name] for name in _chosen("--workloads", args.workloads or [], known)]
    workloads += _sweep(args)
    peers = [*dict.fromkeys(peer for each in known.values() for peer in each.peers), *CEILINGS]
    if args.peers is not None:
        peers = _chosen("--peers", args.peers, peers)
    if args.replays < 1:
        raise UserError(f"--replays must be at least 1; got {args.replays}")
    if args.list:
        print(_listing(workloads or list(known.values()), args.json))
        return 0

    device = machine.default_device()
    workloads = workloads or [each for each in known.values() if each.device == device]
    if device == "cpu" and (on_gpu := [each.name for each in workloads if each.device == "cuda"]):
        needy = "the sweep needs" if args.sweep else f"these workloads need: {', '.join(on_gpu)}"
        raise UserError(f"torch sees no GPU, which {needy}")

    with redirect_stdout(sys.stderr):  # peers print as they compile
        progress = tqdm(workloads, unit="workload", leave=False, disable=None)
        results = [measure(workload, peers, args.replays) for workload in progress]
    summary = _summary(args.seed or 0, results) if args.sweep else None
    report = Report(machine.describe(workloads), args.replays, results, sweep=summary)
    print(json.dumps(asdict(report), indent=2) if args.json else render(report))
    return int(any(result.status == "failed" for result in results))
