"""The checks of a sparse kernel, which are attention's with other trials."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

import kernelcut
from kernelcut._ops.attention.verify import edits, form_scenarios
from kernelcut._ops.attention.verify.calls import Call, Scenario, attend, make_call
from kernelcut._ops.attention.verify.trials import Dims, Edit, Trial, checks_of, ragged
from kernelcut._ops.attention.verify.wide_scenarios import latent_trial
from kernelcut._verify.forms import Api, exemptions
from kernelcut._verify.witness import Check
from kernelcut.codegen.families.attention import Point
from kernelcut.codegen.families.attention.arguments import ATTENTION
from kernelcut.codegen.families.dims import LATENT_DIMS
from kernelcut.codegen.families.dtypes import DTYPES
from kernelcut.codegen.families.rows import ROW_LAYOUTS, RowLayout
from kernelcut.codegen.families.sparse import FAMILY
from kernelcut.codegen.install.inventory import Built

_FEW_TOKENS = ((3, 400), (0, 5), (1, 0), (5, 70), (1, 1))
_SMALL = latent_trial("small", ((2, 128), (1, 130), (2, 64)), 3, top_k=64)
_BY_HEAD = Scenario(_FEW_TOKENS, heads=(12, 3), layout=16, top_k=90, by_head=True, sinks=True)


def _small(name: str, *changes: Edit, **options: Any) -> Trial:
    scenario = replace(_SMALL.scenario, **options)
    return Trial(name, Dims.FULL, scenario, edits=changes)


def _end_rows_early(call: Call, generator: torch.Generator) -> None:
    """From none of a row's indices to more than it has."""
    rows, count = call["indices"].shape
    call["gather_kv_valid_length"] = torch.linspace(count + 1, 0, rows).to(call["indices"])


_TRIALS = (
    latent_trial("paged", _FEW_TOKENS, 16, top_k=128),
    latent_trial(
        "packed q_v", _FEW_TOKENS, 71, top_k=77, layout="packed", latent="q_v", sinks=True
    ),
    latent_trial("padded", _FEW_TOKENS, 3, top_k=200, layout="padded", scale=-0.1, num_splits=1),
    latent_trial("slots", _FEW_TOKENS, 128, top_k=65, layout=23, slots=True, lse_base="2"),
    latent_trial("flat slots", _FEW_TOKENS, 2, top_k=9, layout="packed", slots=True, gaps=True),
    latent_trial("long", ((2, 3000),), 4, top_k=2048, layout=1, ramp=True),
    latent_trial("poison", ((9, 40),), 4, top_k=8, poison=True),
    latent_trial("small", _FEW_TOKENS, 5, Dims.SMALL_LATENT, top_k=90, latent="q_v", num_splits=3),
    Trial("apart", Dims.FULL, Scenario(_FEW_TOKENS, layout=16, top_k=100, sinks=True)),
    Trial("small heads", Dims.SMALLEST, Scenario(_FEW_TOKENS, heads=(3, 3), top_k=33)),
    latent_trial("many tokens", ((150, 600), *ragged(20, 9, 900)), 64, gpu_only=True, top_k=300),
    Trial("by KV head", (128, 128), _BY_HEAD, manners="all"),
    Trial("slots by KV head", Dims.FULL, replace(_BY_HEAD, heads=(6, 2), slots=True, num_splits=3)),
    _small("by its one KV head", by_head=True),
    replace(_small("positions"), manners="all"),
    replace(_small("slots", slots=True, latent="q_v"), manners="all"),
    _small("valid lengths", _end_rows_early),
    _small("shared pages", edits.share_two_pages, layout=16),
    _small("offsets that start late", edits.drop_first_sequence),
    _small("equal scores", edits.zero_queries, lengths=((2, 2100),), top_k=2048),
)


def _over_rows(layout: RowLayout) -> Iterator[Trial]:
    """The latent trials, over a cache that holds its own descales."""
    for trial in _TRIALS:
        scenario = replace(trial.scenario, row_bytes=layout.slot_bytes, gaps=False)
        if trial.dims is not Dims.FULL or not scenario.latent:
            continue
        trial = replace(trial, name=f"{trial.name}, {layout.name} rows", scenario=scenario)
        square = replace(trial, dims=Dims.SQUARE, scenario=replace(scenario, latent="view"))
        if layout.dims > LATENT_DIMS:
            yield trial
            if scenario.layout == "packed":
                yield replace(square, name=f"{trial.name} with no rope dims")
        elif not layout.descales_apart:
            yield square
        elif scenario.layout != "packed":  # a page's rows have no stride to choose
            yield replace(square, manners="graph" if trial.manners == "all" else "plain")
    if layout.dims == LATENT_DIMS and not layout.descales_apart:
        by_head = replace(_BY_HEAD, latent="view", row_bytes=layout.slot_bytes)
        yield Trial(f"by KV head, {layout.name} rows", Dims.SQUARE, by_head)


_DESCALE_TRIALS = tuple(form_scenarios.descale_forms(_SMALL.scenario))
_IDLE_DESCALES = _small("idle descales", edits.add_idle_descales)


def apis(kernel: Built) -> list[Api]:
    function = kernelcut.sparse_attention
    forms = {
        "k": ("3-D", "4-D"),
        "indices": ("2-D", "3-D"),
        "lse_base": ("2",),
        "num_splits": ("1",),
    }
    required = ("k_descale", "v_descale") if DTYPES[kernel.point.kv].is_quantised else ()
    exempt = exemptions(function, ATTENTION, kernel) - {"gather_kv_valid_length"}
    return [Api(function, forms, exempt, written=("out",), required=required)]


def checks(kernel: Built, selected: Sequence[Point], device: str) -> Iterator[Check]:
    point = kernel.point
    trials = [*_TRIALS, *(_DESCALE_TRIALS if DTYPES[point.kv].is_quantised else [_IDLE_DESCALES])]
    if (point.q, point.kv) == ("bf16", "e4m3"):
        trials += [trial for layout in ROW_LAYOUTS.values() for trial in _over_rows(layout)]
    trials += [Trial("selected point", each.head_dim, _short_scenario(each)) for each in selected]
    return checks_of(trials, kernel, device)


def sample_points() -> Iterator[Point]:
    return FAMILY.points(page=16)


def call(point: Point, device: str) -> None:
    attend(make_call(_short_scenario(point), point.dtypes, point.head_dim, device))


def _short_scenario(point: Point) -> Scenario:
    return Scenario(((2, 70),), (4, 1), point.page or "packed", latent="view", top_k=40)
