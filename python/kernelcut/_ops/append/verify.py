"""The calls that prove the append of a cache kernel."""

from __future__ import annotations

import random
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, product
from typing import Any

import torch
from torch import Tensor

from kernelcut._ops.append import reference
from kernelcut._ops.append.op import append
from kernelcut._ops.registration import Arguments
from kernelcut._runtime.dtypes import TORCH_DTYPES
from kernelcut._verify.forms import Api
from kernelcut._verify.layouts import Layout, laid_out
from kernelcut._verify.manners import in_every_manner
from kernelcut._verify.witness import Check, watched
from kernelcut.codegen.families.cache.append import APPEND

_DTYPES = (
    ("bf16", "bf16"),
    ("fp16", "e4m3"),
    ("fp32", "fp32"),
    ("e4m3", "e4m3"),
    ("e5m2", "e5m2"),
)
_DIMS_AND_PAIRS = ((128, 24), (59, 7))
_BATCH, _CAPACITY, _HEADS, _KV_HEADS = 4, 40, 19, 2


def cache_append(**arguments: Any) -> None:
    append(arguments)


API = Api(
    cache_append,
    exempt=("arguments",),
    written=[each.name for each in APPEND.arguments if each.kind.is_written],
)


@dataclass(frozen=True)
class Case:
    dtypes: tuple[str, str]  # of the new tokens, and of the caches
    head_dim: int
    pairs: int
    interleaved: bool
    packed: bool
    page_size: int  # 0 for no table
    layout: Layout
    seed: int


def _call(case: Case, device: str) -> Arguments:
    draw, generator = random.Random(case.seed), torch.Generator().manual_seed(case.seed)
    new_type, cache_type = (TORCH_DTYPES[name] for name in case.dtypes)

    def values(dtype: torch.dtype, *shape: int) -> Tensor:
        """Their products are exact in fp32, so fused multiply-adds give the same bits."""
        drawn = torch.randn(shape, generator=generator).bfloat16()
        return laid_out(drawn.to(device).to(dtype), case.layout)

    def ints(numbers: list[int]) -> Tensor:
        return torch.tensor(numbers, dtype=torch.int32, device=device)

    def offsets() -> Tensor | None:
        """The first row and the last ones belong to no sequence."""
        counts = draw.sample([0, 1, 3, 6], _BATCH)
        return ints(list(accumulate(counts, initial=1))) if case.packed else None

    tokens = (_BATCH * 3,) if case.packed else (_BATCH, 3)
    page_size = case.page_size or _CAPACITY
    pages = _BATCH * _CAPACITY // page_size
    table = ints(draw.sample(range(pages), pages)).view(_BATCH, -1)
    angle_type = draw.choice([torch.float32, new_type])
    return dict(
        cache_seqlens=ints([0, 34, 7, 39 if case.seed % 4 == 3 else 19]),
        block_table=table if case.page_size else None,
        k=values(new_type, *tokens, _KV_HEADS, case.head_dim),
        k_cache=values(cache_type, pages, page_size, _KV_HEADS, case.head_dim),
        v=values(new_type, *tokens, _KV_HEADS, 64),
        v_cache=values(cache_type, pages, page_size, _KV_HEADS, 64),
        cu_seqlens_k_new=offsets(),
        k_descale=(10 ** -(3 * torch.rand(_BATCH, _KV_HEADS, generator=generator))).to(device),
        v_descale=draw.choice([None, torch.tensor(0.3, device=device)]),
        q=values(new_type, *tokens, _HEADS, case.head_dim),
        turned_q=values(new_type, _BATCH * 3, _HEADS, case.head_dim),
        cu_seqlens_q=offsets(),
        rotary_cos=values(angle_type, _CAPACITY, 1, case.pairs)[:, 0],
        rotary_sin=values(angle_type, _CAPACITY, 1, case.pairs)[:, 0],
        rotary_seqlens=draw.choice([None, ints([30, 2, 0, 11]), ints([30, 2, 39, 11])]),
        rotary_interleaved=case.interleaved,
        queries_in_order=draw.random() < 0.7,
        seqused_k=ints([-1] * _BATCH),
        equal_offsets=ints([-1] * (_BATCH + 1)),
        queries_each=3,
    )


def faults(case: Case, device: str) -> list[str]:
    got, wanted = _call(case, device), _call(case, "cpu")
    reference.append(wanted)
    watched(cache_append, **got)
    return [
        f"{name} differs in {len(wrong)} elements, the first at {wrong[0].tolist()}"
        for name in API.written
        if len(wrong := (got[name].float().cpu() != wanted[name].float()).nonzero())
    ]


def checks(device: str) -> Iterator[Check]:
    for seed, (dtypes, dims, interleaved) in enumerate(
        product(_DTYPES, _DIMS_AND_PAIRS, (False, True))
    ):
        draw = random.Random(seed)
        layout: Layout = draw.choice(["dense", "padded", "transposed"])
        case = Case(dtypes, *dims, interleaved, seed % 3 == 0, draw.choice([0, 1, 8]), layout, seed)
        check = Check(f"append {case}", partial(faults, case, device))
        yield check
        if seed < 2:
            yield from in_every_manner(check, device)
