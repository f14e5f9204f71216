"""The calls that prove a cache kernel."""

from __future__ import annotations

import random
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product

import torch

from kernelcut import reshape_and_cache
from kernelcut._ops.cache import reference
from kernelcut._runtime.dtypes import TORCH_DTYPES
from kernelcut._verify.coverage import Check
from kernelcut._verify.layouts import LAYOUTS, Layout, laid_out

_WIDE, _FP8 = ("fp16", "bf16", "fp32"), ("e4m3", "e5m2")
_DTYPE_PAIRS = (*product(_WIDE, _WIDE + _FP8), *zip(_FP8, _FP8, strict=True))


@dataclass(frozen=True)
class Case:
    dtypes: tuple[str, str]  # of the new tokens, and of the cache
    tokens: int
    heads: int
    head_dims: tuple[int, ...]  # of K, and of V if there is one
    page_size: int
    layouts: tuple[Layout, ...]  # of the new tokens, and of the cache
    scale_shape: tuple[int, ...]
    seed: int = 0


def random_case(
    seed: int, dtypes: tuple[str, str] | None = None, head_dims: tuple[int, ...] = ()
) -> Case:
    draw = random.Random(seed)
    tokens, heads = draw.randint(1, 40), draw.choice([1, 2, 7])
    return Case(
        dtypes or draw.choice(_DTYPE_PAIRS),
        tokens,
        heads,
        head_dims or draw.choice([(128, 128), (192, 128), (8, 64), (576,), (512, 64), (20, 3)]),
        draw.choice([1, 5, 16, 64]),
        tuple(draw.choices(LAYOUTS[:-1] if seed % 4 else LAYOUTS, k=2)),
        draw.choice([(), (1,), (heads,), (tokens, 1), (tokens, heads)]),
        seed,
    )


def faults(case: Case, device: str) -> list[str]:
    generator = torch.Generator().manual_seed(case.seed)
    source_type, cache_type = (TORCH_DTYPES[name] for name in case.dtypes)
    pages = case.tokens // case.page_size + 2
    slots = torch.randperm(pages * case.page_size, generator=generator)[: case.tokens]
    slots[torch.rand(case.tokens, generator=generator) < 0.2] = -1
    slots = slots.to(device, torch.int64 if case.seed % 3 else torch.int32)

    sources, caches, scales, wanted = [], [], [], []
    for dim in case.head_dims:
        source = torch.randn(case.tokens + 1, case.heads, dim, generator=generator)
        sources.append(laid_out(source.to(device).to(source_type), case.layouts[0]))
        # The small ones saturate e4m3, and the large ones reach its subnormals.
        scales.append(
            (10 ** (5 * torch.rand(case.scale_shape, generator=generator) - 3)).to(device)
        )
        wanted.append(
            torch.full((pages, case.page_size, case.heads, dim), 7.0).to(device, cache_type)
        )
        caches.append(laid_out(wanted[-1], case.layouts[1]))
        reference.write(sources[-1], wanted[-1], slots, scales[-1])

    value, value_cache = (sources[1], caches[1]) if len(sources) > 1 else (None, None)
    reshape_and_cache(
        sources[0], value, caches[0], value_cache, slots, "auto", scales[0], scales[-1]
    )
    return [
        f"{name} differs in {len(wrong)} elements, the first at {wrong[0].tolist()}"
        for name, got, right in zip(("key_cache", "value_cache"), caches, wanted, strict=False)
        if len(wrong := (got.float() != right.float()).nonzero())
    ]


def checks(kernel: object, selected: object, device: str) -> Iterator[Check]:
    for seed, fixed in enumerate(product(_DTYPE_PAIRS, [(192, 128), (20, 3), (576,)])):
        case = random_case(seed, *fixed)
        yield Check(str(case), partial(faults, case, device))
