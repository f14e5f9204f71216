"""With num_splits=1, a token has the same bits in whichever step an engine computes it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from kernelcut._ops.attention.verify import edits
from kernelcut._ops.attention.verify.calls import Call, Scenario, attend, make_call
from kernelcut._ops.cache import nvfp4
from kernelcut._runtime.errors import KernelNotBuiltError
from kernelcut._verify.witness import Check
from kernelcut.codegen.families.attention import Point
from kernelcut.codegen.families.attention.rules import is_wide
from kernelcut.codegen.families.dtypes import DTYPES

_TOKENS = 150
_LONG_PREFIX = 8100  # the tokens after it cross a multiple of every tile's and split's size

# A step is a batch of runs of one prompt's tokens. Each run has the tokens before it in its cache.
Step = tuple[tuple[int, int], ...]
_STEPS: dict[str, Step] = {
    "a decode": ((149, 150),),
    "decodes": ((0, 1), (63, 64), (64, 65), (91, 92), (92, 93), (128, 129)),
    "drafts": ((142, 150), (62, 65), (91, 93), (7, 8)),
    "a chunk": ((113, 150),),
    "a mixed batch": ((0, 50), (100, 101), (50, 150), (125, 129), (85, 94)),
}
_BY_ROW = ("q", "q_v", "key_ranges", "attn_mask")
_BY_SEQUENCE = ("block_table", "alibi_slopes", "dynamic_causal", *edits.DESCALES)


def checks(point: Point, device: str) -> Iterator[Check]:
    """Of a prefill kernel. Its decode kernel, if that is built, serves the short runs."""
    for name, scenario, masks in _prompts(point):
        label = f"a token in any step, {name} ({scenario})"
        yield Check(label, partial(faults, point, device, scenario, masks))


def _prompts(point: Point) -> Iterator[tuple[str, Scenario, bool]]:
    causal = Scenario(((_TOKENS, _TOKENS),), heads=(6, 2), layout=16, causal=True, num_splits=1)
    if is_wide(point):
        yield "with V apart", replace(causal, heads=(2, 1)), False
        causal = replace(causal, heads=(4, 1), latent="view")
        if point.kv != "nvfp4":
            yield "with q_v", replace(causal, latent="q_v"), False
    cached = replace(causal, lengths=((_TOKENS, _TOKENS + 300),))
    long = replace(causal, lengths=((_TOKENS, _TOKENS + _LONG_PREFIX),), heads=(1, 1))
    yield "with no prefix", causal, False
    yield "after a long prefix", long, False
    yield "in a window", replace(cached, window=(200, 0), sinks=True), False
    yield "with a soft cap and ALiBi", replace(cached, softcap=3.0, alibi=True), False
    yield "under every mask", replace(cached, window=(290, 0), alibi=True), True
    if DTYPES[point.kv].bits == 8:
        yield "with scales by token", replace(cached, token_scales=True), False


def faults(point: Point, device: str, scenario: Scenario, masks: bool = False) -> list[str]:
    """``scenario`` has one paged sequence. Its prefill in one call is what the steps must match."""
    prompt = make_call(scenario, point.dtypes, point.head_dim, device)
    if masks:
        _add_masks(prompt)
    whole = _bits(attend(_step(prompt, ((0, _TOKENS),))))
    found = []
    for name, step in _STEPS.items():
        rows = _rows(step)
        call = _step(prompt, step)
        for layout, posed in (("paged", call), ("contiguous", _contiguous(call))):
            try:
                bits = _bits(attend(posed)) if posed else whole[rows]
            except KernelNotBuiltError:
                continue
            if differing := (bits != whole[rows]).any(dim=1).nonzero().flatten().tolist():
                found.append(
                    f"token {rows[differing[0]]} has other bits in {name}, {layout}, than in "
                    "one prefill, though num_splits is 1"
                )
    return found


def _rows(step: Step) -> list[int]:
    return [row for first, end in step for row in range(first, end)]


def _bits(result: tuple[Tensor, Tensor]) -> Tensor:
    """The bytes of each token's output and LSE."""
    out, lse = result
    parts = (out.flatten(), lse.T.flatten())
    return torch.cat([part.view(torch.uint8).view(len(out), -1) for part in parts], dim=1)


def _add_masks(prompt: Call) -> None:
    """The columns of the dense mask count from the first key, until ``_step`` aligns them."""
    device, keys = prompt["q"].device, prompt["max_seqlen_k"]
    generator = torch.Generator(device).manual_seed(0)
    position = torch.arange(keys - _TOKENS, keys, device=device)
    bounds = [0 * position + 130, 0 * position + 170, position - 100, position + 1]
    prompt["key_ranges"] = torch.stack(bounds, dim=-1).view(_TOKENS, 2, 2).int()
    bias = torch.randn(_TOKENS, keys, generator=generator, device=device)
    prompt["attn_mask"] = bias.masked_fill(bias < -1, -torch.inf)
    prompt["attention_chunk"] = 400
    prompt["dynamic_causal"] = torch.ones(1, dtype=torch.bool, device=device)


def _step(prompt: Call, step: Step) -> Call:
    rows, prefix = _rows(step), prompt["max_seqlen_k"] - _TOKENS
    queries, keys = [end - first for first, end in step], [prefix + end for _, end in step]
    call = dict(prompt)
    for name in call.keys() & _BY_ROW:  # torch cannot index every FP8 dtype
        call[name] = torch.cat([prompt[name][first:end] for first, end in step])
    for name in call.keys() & _BY_SEQUENCE:
        if call[name].dim() < 3:
            call[name] = torch.cat([prompt[name]] * len(step))
    if "attn_mask" in call:  # it covers the last keys of each sequence
        masks = zip(call["attn_mask"].split(queries), step, strict=True)
        call["attn_mask"] = torch.cat([mask.roll(_TOKENS - end, 1) for mask, (_, end) in masks])
    integers = prompt["cu_seqlens_q"].new_tensor
    return call | {
        "out": prompt["out"].new_empty((len(rows), *prompt["out"].shape[1:])),
        "cu_seqlens_q": integers([0, *accumulate(queries)]),
        "seqused_k": integers(keys),
        "max_seqlen_q": max(queries),
        "max_seqlen_k": max(keys),
    }


def _contiguous(call: Call) -> Call | None:
    """The same step over a cache with no table, if its format allows a copy of rows."""
    k, v = call["k"], call["v"]
    if nvfp4.is_cache(k):
        return None
    table = call["block_table"]
    pages = table[0, : -(-call["max_seqlen_k"] // k.size(1))].long()

    def gathered(cache: Tensor) -> Tensor:
        rows = cache.view(torch.uint8)[pages].flatten(0, 1).view(cache.dtype)
        return rows.expand(len(table), *rows.shape)

    flat = {name: value for name, value in call.items() if name != "block_table"}
    if v.data_ptr() == k.data_ptr():
        flat["k"] = gathered(k)
        flat["v"] = flat["k"][..., : v.size(-1)]
    elif "q_v" in call:
        both = torch.cat([gathered(v)[:1], gathered(k)[:1]], dim=-1).expand(len(table), -1, -1, -1)
        flat["v"], flat["k"] = both[..., : v.size(-1)], both[..., v.size(-1) :]
    else:
        flat["k"], flat["v"] = gathered(k), gathered(v)
    for name in call.keys() & edits.DESCALES:
        if call[name].dim() == 3:
            flat[name] = gathered(call[name])
    return flat
