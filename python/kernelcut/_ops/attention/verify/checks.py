"""The checks of an attention kernel."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial

import torch

import kernelcut
from kernelcut._ops.attention.verify import (
    cache_scenarios,
    edits,
    form_scenarios,
    invariance,
    mask_scenarios,
    sharing_scenarios,
)
from kernelcut._ops.attention.verify.calls import Scenario, attend, make_call
from kernelcut._ops.attention.verify.scenarios import TRIALS
from kernelcut._ops.attention.verify.trials import Dims, Trial, checks_of
from kernelcut._ops.attention.verify.wide_scenarios import WIDE_TRIALS
from kernelcut._runtime.manifest import inventory
from kernelcut._verify.forms import Api, exemptions, record_of
from kernelcut._verify.witness import Check
from kernelcut.codegen.families.attention import FAMILY, Point
from kernelcut.codegen.families.attention.arguments import ATTENTION
from kernelcut.codegen.families.attention.rules import is_wide
from kernelcut.codegen.families.dtypes import DTYPES
from kernelcut.codegen.families.implementations import XMX
from kernelcut.codegen.install.inventory import Built

_TABLE_FORMS = ("0-D", "1-D", "2-D", "expanded", "float32", "float16", "bfloat16")


def apis(kernel: Built) -> list[Api]:
    forms = {
        "k": ("3-D", "4-D"),
        "window_size": tuple(map(str, form_scenarios.WINDOWS)),
        "alibi_slopes": ("1-D", "2-D"),
        "s_aux": ("1-D", "2-D", "float32"),
        "num_splits": ("1", "4"),
        "lse_base": ("2",),
        "dynamic_causal": ("int32", "bool"),
        "attn_mask": ("2-D", "3-D", "4-D", "expanded", "bool", "float32", "float16", "bfloat16"),
    }
    for descale, dtype in zip(edits.DESCALES, ("q", "kv", "kv"), strict=True):
        forms[descale] = _TABLE_FORMS if _is_quantised(getattr(kernel.point, dtype)) else ()
    if DTYPES[kernel.point.kv].bits == 8 and "token_scales" in record_of(kernel).accepts:
        forms["k_descale"] = forms["v_descale"] = (*_TABLE_FORMS, "3-D")
    function = kernelcut.flash_attn_varlen_func
    exempt, required = exemptions(function, ATTENTION, kernel), _required(kernel.point)
    if kernel.point.kv != "nvfp4":
        return [Api(function, forms, exempt, required, written=("out",))]
    # Such a cache comes in pages that have no gaps, and takes no q_v.
    forms["k"], exempt = ("4-D",), exempt | {"cu_seqlens_k", "q_v"}
    return [Api(function, forms, exempt, [*required, "seqused_k"], ("out",), rigid=("k", "v"))]


def checks(kernel: Built, selected: Sequence[Point], device: str) -> Iterator[Check]:
    point = kernel.point
    trials = [*_trials(point.op, is_wide(point), point.kv)]
    if point.kv == "nvfp4":
        trials = [trial for trial in trials if trial.scenario.latent != "q_v"]
    if kernel.variant and is_wide(point):
        trials += [trial.as_latent() for trial in TRIALS[point.op]]
    trials += [_selected_point(each, kernel) for each in selected]
    yield from checks_of(trials, kernel, device)
    yield Check("a sequence alone and in a batch", partial(_batch_variance, point, device))
    # Without a decode kernel of its own, the matrix engine leaves short runs to the plain one.
    own = kernel.implementation.name
    leaves_decodes = own == XMX.name and not inventory().kernel(replace(point, op="decode"), own)
    if point.op == "prefill" and not leaves_decodes:
        yield from invariance.checks(point, device)


def sample_points() -> Iterator[Point]:
    return (replace(p, page=16) if p.op == "decode" else p for p in FAMILY.points(page=None))


def call(point: Point, device: str) -> None:
    attend(make_call(_short_scenario(point), point.dtypes, point.head_dim, device))


@cache
def _trials(op: str, wide: bool, kv: str) -> tuple[Trial, ...]:
    forms = [
        *form_scenarios.in_each_layout(op),
        *form_scenarios.boundaries(op),
        *form_scenarios.argument_forms(op, _is_quantised(kv)),
        *mask_scenarios.trials(op),
        *sharing_scenarios.trials(op, DTYPES[kv].bits == 8),
        *(cache_scenarios.token_scale_trials(op) if DTYPES[kv].bits == 8 else ()),
        *(cache_scenarios.nvfp4_trials(op) if kv == "nvfp4" else ()),
    ]
    if not wide:
        second_term = Scenario(form_scenarios.SMALL[op], layout=16, causal=True, latent="q_v")
        return (*TRIALS[op], *forms, Trial("q_v", Dims.SHORT_V, second_term))
    # Most wide heads are MLA's, so the forms are tried on those.
    packed, padded, small_pages, *others = forms
    latent = [trial.as_latent() for trial in (padded, *others)]
    in_two_parts = [trial.as_latent("q_v") for trial in (packed, small_pages)]
    return (*TRIALS[op], *WIDE_TRIALS[op], small_pages, *latent, *in_two_parts)


def _is_quantised(dtype: str) -> bool:
    return DTYPES[dtype].is_quantised


def _required(point: Point) -> list[str]:
    """The optional arguments without which no call reaches this point."""
    dtypes = {"q_descale": point.q, "k_descale": point.kv, "v_descale": point.kv}
    required = [name for name, dtype in dtypes.items() if _is_quantised(dtype)]
    return required if point.o == DTYPES[point.q].output else [*required, "out"]


def _short_scenario(point: Point) -> Scenario:
    queries = 19 if point.op == "prefill" else 1
    return Scenario(((queries, 70),), layout=point.page or "packed", causal=True)


def _selected_point(point: Point, kernel: Built) -> Trial:
    trial = Trial("selected point", point.head_dim, _short_scenario(point))
    return replace(trial.as_latent(), dims=point.head_dim) if kernel.variant else trial


def _batch_variance(point: Point, device: str) -> list[str]:
    """With num_splits=1, a sequence's bits do not depend on its batch."""
    queries = 9 if point.op == "prefill" else 2
    lengths = ((queries, 300), (queries, 1100), (queries + 3, 70))
    usual = Scenario(lengths, heads=(4, 1), layout=16, causal=True, num_splits=1)
    scenario = replace(usual, latent="view") if is_wide(point) else usual
    batch, alone = (make_call(scenario, point.dtypes, point.head_dim, device) for _ in range(2))
    edits.keep_sequences(alone, 1, 2)
    rows = slice(queries, 2 * queries)
    (out, lse), (own_out, own_lse) = attend(batch), attend(alone)
    same = torch.equal(out[rows], own_out[rows]) and torch.equal(lse[:, rows], own_lse[:, rows])
    return [] if same else ["its bits differ, though num_splits is 1"]
