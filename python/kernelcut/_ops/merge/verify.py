"""The calls that prove a merge kernel."""

from __future__ import annotations

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product

import torch
from torch import Tensor

from kernelcut import merge_attn_states, merge_states
from kernelcut._ops.merge import reference
from kernelcut._runtime.dtypes import TORCH_DTYPES
from kernelcut._verify.coverage import Check
from kernelcut._verify.layouts import LAYOUTS, Layout, laid_out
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
    blank = torch.full_like(outs[0], math.nan).to(TORCH_DTYPES[case.fp8 or case.dtype])
    out, lse = laid_out(blank, case.layouts[2]), torch.full_like(sides[1], math.nan)
    scale = lses.new_tensor(0.005) if case.fp8 else None  # a few values saturate in e4m3
    merge_attn_states(out, *sides, lse, case.tokens_with_context, scale, lse_base=case.base)
    return reference.merge_pair(*sides, case.tokens_with_context, case.base).fault(
        out, lse.T, scale
    )


def faults(case: Case, device: str) -> list[str]:
    outs, lses = _states(case, device)
    if case.form == "pair":
        fault = _pair_fault(case, outs, lses)
    elif case.form == "stack":
        v = laid_out(outs.movedim(0, 1), case.layouts[0])
        result = merge_states(v, lses.movedim(0, 1), lse_base=case.base)
        fault = reference.merge(outs, lses, case.base).fault(*result)
    else:
        rank = case.seed % len(lses)
        own = laid_out(outs[rank], case.layouts[0])
        result = correct_attn_out(own, lses, rank, is_lse_base_on_e=case.base == "e")
        fault = reference.term(outs[rank], lses, rank, case.base).fault(*result)
    return [fault] if fault else []


def checks(kernel: object, selected: object, device: str) -> Iterator[Check]:
    for seed, fixed in enumerate(product(_FORMS, _DTYPES, (128, 72, 20, 576, 512))):
        case = random_case(seed, *fixed)
        yield Check(str(case), partial(faults, case, device))
