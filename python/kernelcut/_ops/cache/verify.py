"""The calls that prove a cache kernel."""

from __future__ import annotations

import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

import torch
from torch import Tensor

from kernelcut import reshape_and_cache
from kernelcut._ops.append import verify as append
from kernelcut._ops.cache import nvfp4, reference
from kernelcut._ops.scaled_cache import verify as scaled_cache
from kernelcut._runtime.dtypes import TORCH_DTYPES
from kernelcut._verify.forms import Api
from kernelcut._verify.layouts import LAYOUTS, Layout, laid_out
from kernelcut._verify.manners import at_large_offsets, in_a_graph, in_every_manner
from kernelcut._verify.witness import Check, watched

_WIDE, _FP8 = ("fp16", "bf16", "fp32"), ("e4m3", "e5m2")
_DTYPE_PAIRS = (*product(_WIDE, (*_WIDE, *_FP8, "int8")), *zip(_FP8, _FP8, strict=True))
_BYTE_CACHES = {"fp8": "e4m3", "fp8_e4m3": "e4m3", "fp8_e5m2": "e5m2", "int8": "int8"}
_FINDING_SCALES = {"fp8_per_token_head": "e4m3", "int8_per_token_head": "int8", "fp8_e5m2": "e5m2"}
_NVFP4_LAYOUTS: tuple[Layout, ...] = ("dense", "transposed")  # its pages have no gaps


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
    scale_dtype: str | None = "fp32"  # None leaves the scales out
    as_bytes: str = ""  # the kv_cache_dtype under which the caches are passed as uint8
    finds_scales: bool = False  # the write works out a scale for each token and head
    one_row: bool = False  # a token's K and V lie side by side, as vLLM keeps them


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
    if case.seed % 2:
        slots = torch.stack([slots, -slots], dim=1)[:, 0]

    sources, caches, scales, results = [], [], [], {}
    joint = torch.full((pages, case.heads, case.page_size, sum(case.head_dims)), 7.0)
    halves = joint.to(device, cache_type).transpose(1, 2).split_with_sizes(case.head_dims, -1)
    for dim, side, half in zip(case.head_dims, ("key", "value"), halves, strict=False):
        source = torch.randn(case.tokens + 1, case.heads, dim, generator=generator)
        source[case.tokens // 2, 0] = 0  # its scale cannot be its largest value over the dtype's
        sources.append(laid_out(source.to(device).to(source_type), case.layouts[0]))
        row = nvfp4.row_bytes(dim) if case.dtypes[1] == "nvfp4" else dim
        blank = torch.full((pages, case.page_size, case.heads, row), 7.0).to(device, cache_type)
        cache, wanted = (laid_out(blank, case.layouts[1]) for _ in range(2))
        cache = half if case.one_row else cache
        scale = wanted_scale = _scale(case, blank, generator)
        results[f"{side}_cache"] = cache, wanted
        if case.finds_scales and scale is not None:
            wanted_scale = scale.clone()
            results[f"{side[0]}_scale"] = scale, wanted_scale
        reference.write(sources[-1], wanted, slots, wanted_scale)
        caches.append(cache.view(torch.uint8) if case.as_bytes else cache)
        scales.append(scale)

    value, value_cache = (sources[1], caches[1]) if len(sources) > 1 else (None, None)
    options = case.as_bytes or "auto", scales[0], scales[1] if len(scales) > 1 else None
    watched(reshape_and_cache, sources[0], value, caches[0], value_cache, slots, *options)
    return [
        f"{name} differs in {len(wrong)} elements, the first at {wrong[0].tolist()}"
        for name, (got, right) in results.items()
        if len(wrong := (got.float() != right.float()).nonzero())
    ]


def _scale(case: Case, cache: Tensor, generator: torch.Generator) -> Tensor | None:
    if case.finds_scales:
        return cache.new_full(cache.shape[:3], 7.0, dtype=torch.float32)
    # The small ones saturate e4m3, and the large ones reach its subnormals.
    scale = 10 ** (5 * torch.rand(case.scale_shape, generator=generator) - 3)
    if case.dtypes[0] == "bf16" and case.seed % 2:  # leaves some values midway between two codes
        scale = scale.log2().round().exp2()
    return scale.to(cache.device, TORCH_DTYPES[case.scale_dtype]) if case.scale_dtype else None


def apis(kernel: object) -> list[Api]:
    scale_forms = ("0-D", "1-D", "2-D", "3-D", "float32", "float16", "bfloat16")
    forms = {
        "value": ("absent",),
        "slot_mapping": ("int32", "int64"),
        "kv_cache_dtype": (*_BYTE_CACHES, *_FINDING_SCALES, "nvfp4"),
        "k_scale": scale_forms,
        "v_scale": scale_forms,
    }
    return [
        Api(reshape_and_cache, forms, written=("key_cache", "value_cache", "k_scale", "v_scale")),
        append.API,
        *scaled_cache.apis(),
    ]


def checks(kernel: object, selected: object, device: str) -> Iterator[Check]:
    def check(case: Case) -> Check:
        return Check(str(case), partial(faults, case, device))

    for seed, fixed in enumerate(product(_DTYPE_PAIRS, [(192, 128), (20, 3), (576,)])):
        yield check(random_case(seed, *fixed))
    tokens, heads = 37, 3
    usual = Case(("bf16", "e4m3"), tokens, heads, (128, 64), 16, ("dense",) * 2, (tokens, heads))
    shapes = [(), (1,), (heads,), (1, heads), (tokens, 1), (tokens, heads)]
    for seed, (shape, dtype) in enumerate(zip(shapes, _WIDE * 2, strict=True)):
        yield check(replace(usual, scale_shape=shape, scale_dtype=dtype, seed=seed))
    for name, dtype in _BYTE_CACHES.items():
        yield check(replace(usual, dtypes=("fp16", dtype), as_bytes=name))
    for dtype in ("bf16", "e4m3", "int8"):
        yield check(replace(usual, dtypes=("bf16", dtype), head_dims=(192, 128), one_row=True))
    yield check(replace(usual, tokens=700, scale_shape=()))  # enough to be shared out
    for case in (usual, replace(usual, dtypes=("bf16", "bf16"), scale_dtype=None, seed=1)):
        yield from in_every_manner(check(case), device)
    for name, dtype in _FINDING_SCALES.items():
        finding = replace(usual, dtypes=("bf16", dtype), as_bytes=name, finds_scales=True)
        yield check(replace(finding, dtypes=("fp32", dtype), head_dims=(20, 3), seed=1))
        yield check(replace(finding, dtypes=("fp16", dtype), head_dims=(576,), page_size=5))
    yield from in_every_manner(check(finding), device)
    for seed, (dtype, layout) in enumerate(product(_WIDE, _NVFP4_LAYOUTS)):
        packing = replace(
            usual, dtypes=(dtype, "nvfp4"), as_bytes="nvfp4", scale_shape=shapes[seed]
        )
        yield check(replace(packing, head_dims=(128, 48), layouts=("padded", layout), seed=seed))
    yield from at_large_offsets(check(packing), "rows")
    yield from in_a_graph(check(packing), device)
    yield from append.checks(device)
    yield from scaled_cache.checks(device)
