"""The calls that prove a merge kernel."""

from __future__ import annotations

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

import torch
from torch import Tensor

from kernelcut import merge_attn_states, merge_states
from kernelcut._ops.merge import reference
from kernelcut._runtime.dtypes import TORCH_DTYPES
from kernelcut._verify.forms import Api
from kernelcut._verify.layouts import LAYOUTS, Layout, laid_out
from kernelcut._verify.manners import in_every_manner
from kernelcut._verify.witness import Check, watched
from kernelcut.distributed import correct_attn_out

_FORMS = ("pair", "stack", "term")
_DTYPES = ("fp16", "bf16", "fp32")


@dataclass(frozen=True)
class Case:
    form: str
    dtype: str
    shape: tuple[int, int, int, int]  # states, tokens, heads, head dim
    base: str
    layouts: tuple[Layout, ...]  # of the first input, the second and the output
    fp8: str | None = None
    tokens_with_context: int | None = None
    seed: int = 0
    with_lse: bool = True
    over: int | None = None  # the side that a pair's results are written over


def random_case(
    seed: int, form: str | None = None, dtype: str | None = None, head_dim: int = 0
) -> Case:
    draw = random.Random(seed)
    form = form or draw.choice(_FORMS)
    states, tokens = 2 if form == "pair" else draw.choice([1, 2, 3, 9]), draw.randint(1, 40)
    head_dim = head_dim or draw.choice([1, 8, 20, 64, 72, 128, 192, 512, 576])
    layouts = draw.choices(LAYOUTS[:-1] if seed % 4 else LAYOUTS, k=3)
    return Case(
        form,
        dtype or draw.choice(_DTYPES),
        (states, tokens, draw.choice([1, 3, 8]), head_dim),
        draw.choice("e2"),
        tuple(layouts),
        fp8=draw.choice([None, None, "e4m3", "e5m2"]) if form == "pair" else None,
        tokens_with_context=draw.choice([None, draw.randint(0, tokens)])
        if form == "pair"
        else None,
        seed=seed,
    )


def _states(case: Case, device: str) -> tuple[Tensor, Tensor]:
    """Outputs [N, T, H, D] and LSEs [N, T, H]. Some states are empty, with NaN for an output."""
    generator = torch.Generator().manual_seed(case.seed)
    outs = torch.randn(case.shape, generator=generator)
    spread = 10 ** (3 * torch.rand(case.shape[1:3], generator=generator) - 1)
    lses = spread * torch.randn(case.shape[:3], generator=generator)
    luck = torch.rand(case.shape[:3], generator=generator)
    lses[luck < 0.1], lses[luck > 0.9] = -math.inf, math.inf
    outs[lses.isinf()] = math.nan
    return outs.to(device, TORCH_DTYPES[case.dtype]), lses.to(device)


def _pair_fault(case: Case, outs: Tensor, lses: Tensor) -> str | None:
    prefix, suffix = laid_out(outs[0], case.layouts[0]), laid_out(outs[1], case.layouts[1])
    sides = prefix, lses[0].T.contiguous(), suffix, lses[1].T
    expected = reference.merge_pair(*sides, case.tokens_with_context, case.base)
    if case.over is None:
        blank = torch.full_like(outs[0], math.nan).to(TORCH_DTYPES[case.fp8 or case.dtype])
        out, lse = laid_out(blank, case.layouts[2]), torch.full_like(sides[1], math.nan)
    else:
        out, lse = sides[2 * case.over], sides[2 * case.over + 1]
    scale = lses.new_tensor(0.005) if case.fp8 else None  # a few values saturate in e4m3
    options = lse if case.with_lse else None, case.tokens_with_context, scale
    watched(merge_attn_states, out, *sides, *options, lse_base=case.base)
    return expected.fault(out, lse.T if case.with_lse else None, scale)


def faults(case: Case, device: str) -> list[str]:
    outs, lses = _states(case, device)
    if case.form == "pair":
        fault = _pair_fault(case, outs, lses)
    elif case.form == "stack":
        v = laid_out(outs.movedim(0, 1), case.layouts[0])
        result = watched(merge_states, v, lses.movedim(0, 1), lse_base=case.base)
        fault = reference.merge(outs, lses, case.base).fault(*result)
    else:
        rank = case.seed % len(lses)
        own = laid_out(outs[rank], case.layouts[0])
        result = watched(correct_attn_out, own, lses, rank, is_lse_base_on_e=case.base == "e")
        fault = reference.term(outs[rank], lses, rank, case.base).fault(*result)
    return [fault] if fault else []


def apis(kernel: object) -> list[Api]:
    pair_forms = {
        "output": ("float16", "bfloat16", "float32", "float8_e4m3fn", "float8_e5m2"),
        "prefill_tokens_with_context": ("0",),
    }
    return [
        Api(merge_attn_states, pair_forms, written=("output", "output_lse")),
        Api(merge_states, {"lse_base": ("e", "2")}),
        Api(correct_attn_out, exempt=("ctx",), written=("out",)),
    ]


def checks(kernel: object, selected: object, device: str) -> Iterator[Check]:
    def check(case: Case) -> Check:
        return Check(str(case), partial(faults, case, device))

    for seed, fixed in enumerate(product(_FORMS, _DTYPES, (128, 72, 20, 576, 512))):
        yield check(random_case(seed, *fixed))
    pair = Case("pair", "bf16", (2, 37, 3, 128), "e", ("dense",) * 3)
    for case in (
        replace(pair, with_lse=False),
        replace(pair, with_lse=False, fp8="e4m3", base="2"),
        replace(pair, fp8="e5m2", tokens_with_context=0),
        replace(pair, over=0, tokens_with_context=30),
        replace(pair, over=1, tokens_with_context=99),
        replace(pair, shape=(2, 700, 8, 64)),  # enough to be shared out
        replace(pair, form="stack", shape=(70, 3, 2, 64), base="2"),
    ):
        yield check(case)
    stack = replace(pair, form="stack", shape=(3, 9, 3, 64))
    for case in (pair, stack, replace(stack, form="term", seed=1)):
        yield from in_every_manner(check(case), device)
