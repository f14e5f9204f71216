"""The trials of plans: sequences begin with the same pages, and the call is told so."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import cycle

import torch
from torch import Generator

from kernelcut._ops.attention.verify import edits, mask_scenarios
from kernelcut._ops.attention.verify.calls import Call, Scenario
from kernelcut._ops.attention.verify.trials import Dims, Edit, Lengths, Trial
from kernelcut._ops.plan.api import get_scheduler_metadata
from kernelcut._ops.plan.contents import shared_runs
from kernelcut._verify.witness import Fault

Groups = Sequence[tuple[Sequence[int], int]]  # some sequences, and the keys that they share

_VAST = 1 << 20  # heads, as the plan is told: a key is then so large that any sharing pays

# A system prompt, two prompts after it with their samples, and sequences that share nothing.
_NESTED: Lengths = ((1, 800), (2, 70), (1, 771), (3, 900), (0, 5), (1, 450), (2, 790), (1, 769))
_NESTED_GROUPS: Groups = (((0, 2, 3, 5, 6, 7), 384), ((0, 6), 768), ((2, 3, 7), 768))
# One run is tall enough for several blocks of rows, and others have from 8 to 64 rows.
_MANY: Lengths = tuple((1 + (i % 7 == 0), 2100 + i * 389 % 700) for i in range(75))
_MANY_GROUPS: Groups = (
    (range(0, 75, 2), 1024),
    (range(0, 28, 2), 2048),
    ((1, 73), 2048),
    (range(3, 19, 2), 1536),
)


def trials(op: str, quantised: bool) -> Iterator[Trial]:
    def trial(name: str, scenario: Scenario, *more: Edit, groups: Groups = _NESTED_GROUPS) -> Trial:
        large = len(scenario.lengths) >= len(_MANY)
        return Trial(name, Dims.FULL, scenario, large, (partial(share_pages, groups), *more))

    nested = Scenario(_NESTED, heads=(4, 2), layout=16, causal=True)
    many = replace(nested, lengths=_MANY, heads=(8, 2), layout=64)
    if op == "prefill":
        chunk = ((40, 800),)
        beside = (((0, 2, 3, 5, 6, 7, 8), 384), *_NESTED_GROUPS[1:])
        mixed = replace(nested, lengths=_NESTED + chunk)
        yield trial("shared pages beside a chunk", mixed, groups=beside)
        mixed = replace(many, lengths=_MANY + chunk * 2)
        yield trial("many shared pages beside chunks", mixed, groups=_MANY_GROUPS)
        return

    one_scale = edits.reshaping(**dict.fromkeys(edits.DESCALES, lambda scales: scales[0]))
    yield replace(trial("nested prefixes", nested, one_scale), manners="graph")
    yield trial("shared pages with sinks", replace(nested, sinks=True, layout=1, ramp=True))
    yield trial("shared pages under a soft cap", replace(nested, softcap=3.0, layout=24), one_scale)
    yield trial("shared pages with ALiBi", replace(nested, alibi=True, causal=False))
    yield trial("shared pages in a window", replace(nested, window=(600, 0), poison=True))
    yield trial("shared pages in few splits", replace(nested, num_splits=2), one_scale)
    yield trial("shared pages that have grown", nested, one_scale, _plan_shorter_sequences)
    yield trial("shared pages in chunks", nested, edits.setting(attention_chunk=500))
    yield trial("shared pages in ranges", nested, partial(mask_scenarios.ranges_around_a_hole, 4))
    yield trial("shared pages under a bias", nested, _bias)
    yield trial("shared pages of one rank", nested, partial(mask_scenarios.interleaved, 3, 1))
    yield trial("a NaN in a shared page", nested, one_scale, _poison_shared_key)
    if quantised:
        yield trial("shared pages with scales by token", replace(nested, token_scales=True))
    tall = trial("many shared pages", replace(many, sinks=True), one_scale, groups=_MANY_GROUPS)
    yield replace(tall, manners="graph")
    yield trial("many rising scores", replace(many, ramp=True), one_scale, groups=_MANY_GROUPS)
    yield trial("many windows", replace(many, window=(1500, 0), layout=16), groups=_MANY_GROUPS)


def share_pages(groups: Groups, call: Call, _: Generator) -> None:
    table, page = call["block_table"], call["k"].size(1)
    for (first, *others), keys in groups:
        table[others, : keys // page] = table[first, : keys // page].clone()
    _plan(call, call["seqused_k"])


def _plan(call: Call, lengths: torch.Tensor) -> None:
    group = call["q"].size(1) // call["k"].size(2)
    plan = call["scheduler_metadata"] = get_scheduler_metadata(
        *(len(lengths), call["max_seqlen_q"], call["max_seqlen_k"], group * _VAST, _VAST, 128),
        lengths,
        cu_seqlens_q=call["cu_seqlens_q"],
        page_size=call["k"].size(1),
        block_table=call["block_table"],
    )
    if shared_runs(plan) == []:
        raise Fault("the plan has found no shared pages")


def _plan_shorter_sequences(call: Call, _: Generator) -> None:
    """As a drafter advances its lengths after the plan was made."""
    shrinks = [
        min(keys, less) for (_, keys), less in zip(edits.lengths_of(call), cycle((0, 3, 70)))
    ]
    _plan(call, call["seqused_k"] - call["seqused_k"].new_tensor(shrinks))


def _bias(call: Call, generator: Generator) -> None:
    """It reaches into the shared keys, and is aligned otherwise for each sequence."""
    bias = torch.randn((*call["q"].shape[:2], 300), generator=generator, device=generator.device)
    call["attn_mask"] = bias.masked_fill(bias < -1, -math.inf)


def _poison_shared_key(call: Call, _: Generator) -> None:
    edits.poison_keys(call, 0, call["seqused_k"].new_tensor([500]).long())
