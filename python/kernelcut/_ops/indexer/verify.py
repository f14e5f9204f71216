"""The checks of an indexer kernel."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import kernelcut
from kernelcut._ops.indexer.calls import Draws, Inputs, Paged, top_k_in_ranges, wrong_with_top_k
from kernelcut._ops.indexer.ops import any_head_dim
from kernelcut._ops.indexer.reference import Scores
from kernelcut._verify.forms import Api
from kernelcut._verify.manners import in_a_graph, in_every_manner
from kernelcut._verify.witness import Check, watched
from kernelcut.codegen.families.attention import Point
from kernelcut.codegen.families.indexer import FAMILY
from kernelcut.codegen.install.inventory import Built

_TOP_K = 48

# Each runs with few enough heads for the narrow kernel, and with more.
_LAYOUTS: dict[str, Callable[[Draws], Inputs]] = {
    "causal": lambda draws: draws.contiguous(600, [0] * 37, range(564, 601)),
    "ragged ranges": lambda draws: draws.contiguous(
        777, [0, 0, 5, 300, 300, 301, 777, 13, 700], [1, 0, 70, 777, 348, 350, 777, 531, 777]
    ),
    "decode": lambda draws: draws.paged([700, 0, 1, 64, 129]),
    "next_n 3, padded pages": lambda draws: draws.paged([2, 333, 50], 3, page=32, padding=48),
    "a length for each row": lambda draws: draws.paged([[9, 200, 0, 77, 201]] * 2, 5, page=48),
    "pages of 2": lambda draws: draws.paged([301, 1, 16], 2, page=2),
    "pages of 1": lambda draws: draws.paged([70, 17], page=1),
    "aligned pages of 5": lambda draws: draws.paged([290, 5], page=5, padding=12),
    "padded slots": lambda draws: draws.paged([[-1, 0], [70, 71], [0, -1]], 2),
}

_SMALL_LAYOUTS: dict[str, Callable[[Draws], Inputs]] = {
    "a few ranges": lambda draws: draws.contiguous(200, [0, 64, 3], [128, 200, 20]),
    "full last pages, some shared": lambda draws: _sharing(draws.paged([128, 64, 192, 65], 2)),
}

# Enough that every block of a large GPU gets several pieces, and each ring goes round.
_GPU_LAYOUTS: dict[str, Callable[[Draws], Inputs]] = {
    "long prefill": lambda draws: draws.contiguous(5000, [3] * 3001, range(2000, 5001)),
    "long decode": lambda draws: draws.paged([150_001, 7, 90_000, 40_000], 2),
}

# From normal draws to scores that a selection by the bits, or by sampling, could get wrong.
DISTRIBUTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "normal": lambda x: x,
    "few values, and zeros of both signs": torch.round,
    "all equal": torch.ones_like,
    "all -inf": lambda x: torch.full_like(x, -torch.inf),
    "mostly -inf": lambda x: x.where(x > 2.5, -torch.inf),
    "infinities": lambda x: x.where(x.abs() < 0.5, x * torch.inf),
    "NaN of both signs": lambda x: x.where(x.abs() < 2, x.new_tensor(torch.nan).copysign(x)),
    "clustered in the last bits": lambda x: 1000 + x / 512,
    "subnormal": lambda x: x * 1e-42,
    "ascending": lambda x: x.sort().values,
}

# On sm90, the fewer rows a call has, the more blocks share each long one: here 8, 4, 2 and 1.
_GPU_ROW_COUNTS = (10, 20, 50, 140)


def apis(kernel: Built) -> list[Api]:
    by_sequence_and_by_row = ("1-D", "2-D")
    paged_forms = {"context_lens": by_sequence_and_by_row}
    hints = ("schedule_meta", "indices")
    # The strides of the logits are arguments of their own, so the logits stay where they are.
    top_k: dict[str, Any] = {"written": ("raw_topk_indices",), "pinned": ("logits",)}
    return [
        Api(kernelcut.fp8_mqa_logits),
        Api(kernelcut.fp8_paged_mqa_logits, paged_forms, exempt=hints, rigid=("kv_cache",)),
        Api(kernelcut.top_k_per_row_prefill, {"stride1": ("1", "2")}, **top_k),
        Api(kernelcut.top_k_per_row_decode, {"seq_lens": by_sequence_and_by_row}, **top_k),
        Api(kernelcut.indexer_topk, paged_forms, rigid=("kv",)),
    ]


def checks(kernel: Built, selected: Sequence[Point], device: str) -> Iterator[Check]:
    dim = kernel.point.head_dim[0]
    layouts = _LAYOUTS if device == "cpu" else {**_LAYOUTS, **_GPU_LAYOUTS}
    for seed, (name, layout) in enumerate(layouts.items()):
        for heads, exact in ((64, False), (40, True), (32, False), (5, True)):
            label = f"{name} ({heads} heads, {'integers' if exact else 'normal values'})"
            yield Check(label, partial(_wrong_with_calls, layout, heads, dim, device, seed, exact))
    for name, layout in _SMALL_LAYOUTS.items():
        check = Check(name, partial(_wrong_with_calls, layout, 32, dim, device, exact=True))
        yield from in_every_manner(check, device)
    if device != "cpu":
        long_decode = partial(_wrong_with_calls, _GPU_LAYOUTS["long decode"], 64, dim, device)
        yield from in_a_graph(Check("long decode", long_decode), device)
    yield Check("max_seqlen_k", partial(_wrong_from_start, dim, device))
    yield Check("no ranges, and the default count", partial(_wrong_by_default, dim, device))
    yield Check("strided columns", partial(_wrong_with_strided_columns, dim, device))
    for point in selected:
        layout = partial(_short_inputs, point)
        yield Check(f"page {point.page}", partial(_wrong_with_calls, layout, 32, dim, device))
    # Top-k has no head dim, and runs on the kernel of the greatest.
    if dim == any_head_dim():
        for name in DISTRIBUTIONS:
            yield Check(f"top-k of {name} scores", partial(_wrong_with_selection, name, device))


def sample_points() -> Iterator[Point]:
    return FAMILY.points(page=None)


def call(point: Point, device: str) -> None:
    _short_inputs(point, Draws(32, point.head_dim[0], device)).logits()


def _short_inputs(point: Point, draws: Draws) -> Inputs:
    if point.page:
        return draws.paged([point.page + 70, 3], page=point.page)
    return draws.contiguous(70, [0, 1], [69, 70])


def _sharing(inputs: Paged) -> Paged:
    inputs.block_table[1:, 0] = inputs.block_table[0, 0]
    return inputs


def _wrong_with_calls(
    layout: Callable[[Draws], Inputs],
    heads: int,
    dim: int,
    device: str,
    seed: int = 0,
    exact: bool = False,
) -> list[str]:
    inputs = layout(Draws(heads, dim, device, seed, exact))
    uncleaned = inputs.logits(clean=False)
    return [
        *inputs.wrong_with_logits(inputs.logits()),
        *inputs.wrong_with_logits(uncleaned, clean=False),
        *inputs.wrong_with_indices(inputs.top_k_of(uncleaned, _TOP_K)),
        *inputs.wrong_with_indices(inputs.indexer_topk(_TOP_K)),
    ]


def _wrong_from_start(dim: int, device: str) -> list[str]:
    inputs = Draws(64, dim, device, exact=True).contiguous(900, [0, 7, 601], [300, 8, 900])
    logits = watched(kernelcut.fp8_mqa_logits, *inputs.arguments, False, 300)
    indices = watched(kernelcut.indexer_topk, *inputs.arguments, _TOP_K, max_seqlen_k=300)
    expected = inputs.expected().from_start(300)
    right = torch.equal(expected._replace(logits=logits.double()).cleaned(), expected.cleaned())
    return inputs.wrong_with_indices(indices) if right else ["the logits differ from the reference"]


def _wrong_by_default(dim: int, device: str) -> list[str]:
    """Keys without ranges are one causal sequence."""
    inputs = Draws(8, dim, device, exact=True).contiguous(2051, [0] * 6, range(2046, 2052))
    return inputs.wrong_with_indices(watched(kernelcut.indexer_topk, *inputs.arguments[:3]))


def _wrong_with_strided_columns(dim: int, device: str) -> list[str]:
    def strided(tensor: Tensor) -> Tensor:
        return torch.stack([tensor, torch.full_like(tensor, 7)], dim=-1)[..., 0]

    dense = Draws(32, dim, device, exact=True).contiguous(300, [0, 9, 150], [300, 70, 299])
    names = ("weights", "scale", "starts", "ends")
    columns: dict[str, Any] = {name: strided(getattr(dense, name)) for name in names}
    inputs = replace(dense, **columns)
    logits = inputs.logits()
    indices = inputs.top_k_of(strided(logits), _TOP_K)
    return [*inputs.wrong_with_logits(logits), *inputs.wrong_with_indices(indices)]


def _wrong_with_selection(distribution: str, device: str) -> list[str]:
    width = 5000 if device == "cpu" else 40_000
    starts = torch.tensor([0, 1, 2, 3, 77, 100, 100, 9, 3, 6], dtype=torch.int32)
    ends = starts.new_tensor(
        [width, width - 1, 2052, 2051, 2126, 101, 100, 4105, width // 2, width // 3]
    )
    normal = torch.randn(len(starts), width, generator=torch.Generator().manual_seed(0))
    scores = Scores(DISTRIBUTIONS[distribution](normal), starts, ends)
    logits = scores.logits.where(scores.valid(), torch.nan)
    logits, starts, ends = logits.to(device), starts.to(device), ends.to(device)
    problems = []
    for k in (1, 2048, width // 3):
        expected = scores.top_k(k)
        for count in (len(starts),) if device == "cpu" else _GPU_ROW_COUNTS:
            rows = torch.arange(count) % len(starts)
            indices = top_k_in_ranges(logits[rows], starts[rows], ends[rows], k)
            problems += wrong_with_top_k(indices.cpu(), expected[rows])
    return problems
