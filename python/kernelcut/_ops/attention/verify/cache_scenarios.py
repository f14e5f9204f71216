"""The trials of scales by token, and of the ways to store an NVFP4 cache."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Generator, Tensor

from kernelcut._ops.attention.verify import edits
from kernelcut._ops.attention.verify.calls import Call, Scenario
from kernelcut._ops.attention.verify.trials import Dims, Edit, Lengths, Trial
from kernelcut._ops.cache import nvfp4

_LENGTHS: dict[str, Lengths] = {
    "prefill": ((40, 290), (9, 32), (12, 0)),
    "decode": ((1, 290), (3, 32), (1, 0)),
}
_GPU_LENGTHS: dict[str, Lengths] = {
    "prefill": ((500, 1300), (16, 6000), (1, 2000)),
    "decode": ((1, 9000), (4, 3000), (1, 1)),
}
_BOTH = ("k_descale", "v_descale")


def token_scale_trials(op: str) -> Iterator[Trial]:
    paged = Scenario(_LENGTHS[op], layout=16, causal=True, token_scales=True)
    large = replace(paged, lengths=_GPU_LENGTHS[op], heads=(8, 2), layout=64)

    def trial(name: str, scenario: Scenario, *changes: Edit) -> Trial:
        return Trial(f"scales by token{name}", Dims.FULL, scenario, scenario is large, changes)

    def largest(scales: Tensor) -> Tensor:
        return scales.nan_to_num().max()

    yield replace(trial("", paged), manners="all")
    yield trial(", packed", replace(paged, layout="packed", softcap=3.0, num_splits=3))
    of_keys = edits.reshaping(k_descale=Tensor.half, v_descale=largest)
    yield trial(", of K alone", replace(paged, layout="padded", causal=False), of_keys)
    of_values = edits.reshaping(k_descale=largest, v_descale=Tensor.bfloat16)
    yield trial(", of V alone", replace(paged, poison=True), of_values)
    yield trial(", of K and V in turn", replace(paged, layout=23), _interleave_scales)
    sliding = replace(paged, window=(70, 0), sinks=True)
    yield trial(", with freed pages", sliding, edits.free_keys_before_window)
    yield trial(", over long caches", large)


def nvfp4_trials(op: str) -> Iterator[Trial]:
    paged = Scenario(_LENGTHS[op], layout=16, causal=True)
    for name, head_major in (("token-major", False), ("head-major", True)):
        restore = partial(_interleave_pages, head_major)
        yield Trial(f"{name} pages of K and V in turn", Dims.FULL, paged, edits=(restore,))


def _interleave_scales(call: Call, _: Generator) -> None:
    call["k_descale"], call["v_descale"] = torch.stack([call[n] for n in _BOTH], dim=-1).unbind(-1)


def _interleave_pages(head_major: bool, call: Call, _: Generator) -> None:
    for name in ("k", "v"):
        pages, tokens, heads, row = call[name].shape
        within = (heads, tokens) if head_major else (tokens, heads)
        cache = call[name].new_full((pages, 2, *within, row), 0xFF)[:, 1]
        cache = cache.transpose(1, 2) if head_major else cache
        for part, values in zip(nvfp4.split(cache), nvfp4.split(call[name]), strict=True):
            part.copy_(values)
        call[name] = cache
