"""The checks of an attention kernel."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from kernelcut._ops.attention.verify.calls import Scenario, attend, make_call, run_and_compare
from kernelcut._ops.attention.verify.scenarios import SHORT_LENGTHS, TRIALS, Dims
from kernelcut._ops.attention.verify.wide_scenarios import SCALED_ROW_TRIALS, WIDE_TRIALS
from kernelcut._verify.coverage import Check
from kernelcut.codegen.families.attention import FAMILY, Point
from kernelcut.codegen.families.attention.rules import is_wide
from kernelcut.codegen.inventory import Built


def checks(kernel: Built, selected: Sequence[Point], device: str) -> Iterator[Check]:
    def run(scenario: Scenario, head_dim: tuple[int, int], seed: int) -> list[str]:
        return run_and_compare(make_call(scenario, kernel.point.dtypes, head_dim, device, seed))

    trials = TRIALS.get(kernel.point.op, ())
    if is_wide(kernel.point):
        trials += WIDE_TRIALS[kernel.point.op]
    if (kernel.point.op, kernel.point.q, kernel.point.kv) == ("sparse", "bf16", "e4m3"):
        trials += SCALED_ROW_TRIALS
    calls = [
        (trial.name, _head_dim(kernel, trial.dims), trial.scenario)
        for trial in trials
        if device != "cpu" or not trial.gpu_only
    ]
    calls += [("selected point", point.head_dim, _short_scenario(point)) for point in selected]
    for seed, (name, head_dim, scenario) in enumerate(calls, 1):
        label = f"{name} (head dim {head_dim[0]}/{head_dim[1]}; {scenario})"
        yield Check(label, partial(run, scenario, head_dim, seed))


def sample_points() -> Iterator[Point]:
    return (replace(p, page=16) if p.op == "decode" else p for p in FAMILY.points(page=None))


def call(point: Point, device: str) -> None:
    attend(make_call(_short_scenario(point), point.dtypes, point.head_dim, device))


def _head_dim(kernel: Built, dims: Dims) -> tuple[int, int]:
    qk, v = kernel.point.head_dim
    smallest_qk, smallest_v = kernel.entry["serves"]["head_dim"][0]
    return {
        Dims.FULL: (qk, v),
        Dims.SMALLEST: (smallest_qk, smallest_v),
        Dims.LESS_16: (qk - 16, v - 16),
        Dims.SHORT_V: (qk, v - 24),
        Dims.SQUARE: (v, v),
        Dims.SMALL_LATENT: (304, 264),
    }[dims]


def _short_scenario(point: Point) -> Scenario:
    dense = Scenario(SHORT_LENGTHS[point.op], layout=point.page or "packed", causal=True)
    return replace(dense, causal=False, top_k=40) if point.op == "sparse" else dense
