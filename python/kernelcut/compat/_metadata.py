"""Checks of lengths and indices, under the names that FlashAttention gives them."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import accumulate, pairwise, repeat

import torch
from torch import Tensor

from kernelcut._ops.registration import Arguments, define_call, is_traced
from kernelcut._runtime.switches import checks_enabled
from kernelcut.codegen.families.arguments import COUNT, OPTIONAL_TENSOR, TENSOR, Call, basic

_OPTIONAL = (
    "cu_seqlens_q",
    "cache_leftpad",
    "cache_batch_idx",
    "cu_seqlens_k_new",
    "rotary_seqlens",
)
_METADATA = Call(
    "check_cache_metadata",
    (
        basic("cache_seqlens", TENSOR),
        *(basic(name, OPTIONAL_TENSOR) for name in _OPTIONAL),
        # new_keys counts those of each sequence, or those of all with cu_seqlens_k_new.
        *(basic(name, COUNT) for name in ("queries", "capacity", "rows", "new_keys", "positions")),
    ),
    "Tensor",
)


def checks_metadata(q: Tensor) -> bool:
    """In a GPU's compiled graph the kernels' checks remain, under their own arguments' names."""
    if is_traced():
        return q.device.type == "cpu"
    if q.is_cpu:
        return True
    return checks_enabled() and not (q.is_cuda and torch.cuda.is_current_stream_capturing())


def checked_lengths(metadata: Arguments) -> Tensor:
    """Gives ``cache_seqlens``. What uses that result waits for the checks, even in a graph."""
    lengths: Tensor = _op(metadata) if is_traced() else _check(metadata)
    return lengths


def _check(metadata: Arguments) -> Tensor:
    """Reads the tensors, and so waits for a GPU."""
    given: Tensor = metadata["cache_seqlens"]
    capacity, new_keys, lengths = metadata["capacity"], metadata["new_keys"], given.tolist()
    all_fit = not lengths or (min(lengths) >= 0 and max(lengths) + new_keys <= capacity)
    if all_fit and all(metadata.get(name) is None for name in _OPTIONAL):
        return given

    def within(name: str, lows: Iterable[int], highs: Iterable[int]) -> list[int]:
        values: list[int] = [] if metadata.get(name) is None else metadata[name].tolist()
        for at, (value, low, high) in enumerate(zip(values, lows, highs, strict=False)):
            if not low <= value <= high:
                raise ValueError(f"{name}[{at}] must be between {low} and {high}; got {value}")
        return values

    def offsets_within(name: str, tokens: int) -> list[int]:
        return within(name, accumulate(metadata[name].tolist(), max, initial=0), repeat(tokens))

    zeros = repeat(0)
    if metadata["cu_seqlens_q"] is not None:
        offsets_within("cu_seqlens_q", metadata["queries"])
    within("cache_seqlens", zeros, repeat(capacity))
    within("cache_leftpad", zeros, lengths)
    within("cache_batch_idx", zeros, repeat(metadata["rows"] - 1))
    added = [new_keys] * len(lengths)
    if metadata.get("cu_seqlens_k_new") is not None:
        added = [
            end - start for start, end in pairwise(offsets_within("cu_seqlens_k_new", new_keys))
        ]
    if new_keys:
        within("cache_seqlens", zeros, (capacity - each for each in added))
        within("rotary_seqlens", zeros, (metadata["positions"] - each for each in added))
    return given


_op = define_call(
    _METADATA,
    lambda metadata: _check(metadata).clone(),
    lambda metadata: torch.empty_like(metadata["cache_seqlens"]),
)
