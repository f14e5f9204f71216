"""``tune``: from a selection to the file of its winners."""

from __future__ import annotations

import argparse
import os
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from ..declare.family import Kernel
from ..declare.library import Library
from ..declare.option import Options
from ..errors import UserError
from ..select import winners
from ..select.winners import Pick, Winners
from .bench import Bench
from .candidates import build_bench, plan_candidates
from .choice import Times, choose, is_within
from .race import Race

_Kernels = Sequence[Kernel[Any]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for flag, default, summary in (
        ("--most", None, "winners for each point (default: half of its candidates)"),
        ("--turns", 15, "how often a candidate is timed on a shape (default: 15)"),
        ("--timeout", 60, "the seconds after which a candidate has hung (default: 60)"),
    ):
        parser.add_argument(flag, type=_positive, default=default, help=summary)
    parser.add_argument("--build-dir", type=Path, help="keeps the candidates for the next tune")


def _positive(text: str) -> int:
    if not (text.isdecimal() and 0 < int(text) < 2**31):
        raise argparse.ArgumentTypeError(f"must be a positive integer, got {text!r}")
    return int(text)


def run(library: Library, options: Options, args: argparse.Namespace) -> int:
    path = _destination(library, options)
    plan = plan_candidates(library, options)
    kernels = [kernel for kernel in plan.kernels if not kernel.variant]
    failed = False
    with tempfile.TemporaryDirectory() as scratch:
        for own in _grouped(kernels, lambda kernel: (kernel.family, kernel.implementation)):
            name = f"{own[0].family.name}_{own[0].implementation.name}"
            print(f"Building {len(own)} candidates of {name}", flush=True)
            program = build_bench(plan, own, Path(args.build_dir or scratch, name).absolute())
            arch = "".join(map(str, library.archs_of(own[0].backend.name, options)))
            with closing(Bench(program, own, args.timeout)) as bench:
                for rivals in _grouped(own, lambda kernel: kernel.family.untuned(kernel.point)):
                    result = _tune_point(bench, rivals, arch, args)
                    winners.save(path, library, [result])  # so an interrupted run keeps its work
                    failed |= not result.picks
    if failed:
        raise UserError(f"some point has no right candidate. The winners of the rest are in {path}")
    print(f"The winners are in {path}")
    return 0


def _destination(library: Library, options: Options) -> Path:
    """What would stop the file from being written is found before anything is built."""
    path = winners.path_of(library, options)
    if path is None:
        raise UserError("tune needs a file to write, so winners cannot be none")
    if not os.access(path.resolve().parent, os.W_OK):
        raise UserError(f"cannot write {path}: name another file with --winners")
    if path.exists():
        winners.load(path, library)
    return path


def _grouped(kernels: _Kernels, key: Callable[[Kernel[Any]], Hashable]) -> Iterable[_Kernels]:
    groups = defaultdict(list)
    for kernel in kernels:
        groups[key(kernel)].append(kernel)
    return groups.values()


def _tune_point(bench: Bench, rivals: _Kernels, arch: str, args: argparse.Namespace) -> Winners:
    family, implementation = rivals[0].family, rivals[0].implementation.name
    assert family.tuning
    shapes = family.tuning.shapes
    race = Race(bench, rivals, shapes)
    times = race.run(args.turns)
    chosen = choose(shapes, times, args.most or len(rivals) // 2) if times else []

    fixed = (axis for axis in family.axes if axis.name not in family.tuned_axes)
    words = [f"{axis.name}={axis.format(getattr(rivals[0].point, axis.name))}" for axis in fixed]
    picked = [next((n for limits, n in chosen if is_within(shape, limits)), "") for shape in shapes]
    head = f"{' '.join([*words, 'on', implementation])}: {_summary(picked, times, len(rivals))}"
    print(head, *(f"  dropped {n}: {why}" for n, why in race.dropped.items()), sep="\n", flush=True)

    values = {k.name: {axis: getattr(k.point, axis) for axis in family.tuned_axes} for k in rivals}
    picks = [Pick(limits, values[name]) for limits, name in chosen]
    point = family.untuned(rivals[0].point)
    return Winners(family, implementation, arch, point, picks, race.dropped)


def _summary(picked: Sequence[str], times: Times, candidates: int) -> str:
    if not times:
        return "no candidate is right"
    best = map(min, zip(*times.values(), strict=True))
    ratios = [
        times[name][at] / least for at, (name, least) in enumerate(zip(picked, best, strict=True))
    ]
    return (
        f"{len(set(picked))} of {candidates} candidates win. They take "
        f"{statistics.geometric_mean(ratios):.3f} of the best time, and {max(ratios):.3f} at worst"
    )
