"""An append in plain torch, one sequence at a time."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise
from types import SimpleNamespace

import torch
from torch import Tensor

from kernelcut._ops.registration import Arguments
from kernelcut._runtime.dtypes import LARGEST, is_quantised


def append(arguments: Arguments) -> None:
    """Takes all of APPEND's arguments."""
    call = SimpleNamespace(**arguments)
    batch = len(call.cache_seqlens)
    if call.q is not None and call.turned_q is not None:
        for sequence, first, rows in _sequences(call.q, call.cu_seqlens_q):
            turned = _turned(call, rows, sequence, call.queries_in_order)
            call.turned_q[first : first + len(rows)] = _rounded(turned, call.turned_q.dtype)
    if call.k is not None and call.k_cache is not None:
        for sequence, _, rows in _sequences(call.k, call.cu_seqlens_k_new):
            turned = _turned(call, rows, sequence, in_order=True)
            scale = None if is_quantised(rows) else call.k_descale
            _store(call, turned, call.k_cache, sequence, scale)
            if call.seqused_k is not None:
                call.seqused_k[sequence] = _new_length(call, sequence, len(rows))
    if call.v is not None and call.v_cache is not None:
        for sequence, _, rows in _sequences(call.v, call.cu_seqlens_k_new):
            scale = None if is_quantised(rows) else call.v_descale
            _store(call, rows.float(), call.v_cache, sequence, scale)
    if call.equal_offsets is not None:
        call.equal_offsets.copy_(torch.arange(batch + 1) * call.queries_each)


def _new_length(call: SimpleNamespace, sequence: int, added: int) -> int:
    """One more than the cache holds, if the tokens pass its end or that of the rotary tables."""
    capacity: int = call.k_cache.shape[1]
    capacity *= 1 if call.block_table is None else call.block_table.shape[1]
    length = int(call.cache_seqlens[sequence])
    fits = 0 <= length <= capacity - added
    if call.rotary_cos is not None and call.rotary_cos.numel():
        start = length if call.rotary_seqlens is None else int(call.rotary_seqlens[sequence])
        fits = fits and 0 <= start <= len(call.rotary_cos) - added
    return length + added if fits else capacity + 1


def _sequences(tensor: Tensor, offsets: Tensor | None) -> Iterator[tuple[int, int, Tensor]]:
    """Each sequence's index, its first token, and its rows."""
    if offsets is None:
        for index, rows in enumerate(tensor):
            yield index, index * len(rows), rows
    else:
        for index, (first, past) in enumerate(pairwise(offsets.tolist())):
            yield index, first, tensor[first:past]


def _turned(call: SimpleNamespace, rows: Tensor, sequence: int, in_order: bool) -> Tensor:
    rows = rows.to(torch.float32, copy=True)
    if call.rotary_cos is None or call.rotary_sin is None:
        return rows
    starts = call.cache_seqlens if call.rotary_seqlens is None else call.rotary_seqlens
    steps = torch.arange(len(rows), device=rows.device) * in_order
    positions = (starts[sequence] + steps).clamp(0, len(call.rotary_cos) - 1)
    cos, sin = (table.float()[positions, None] for table in (call.rotary_cos, call.rotary_sin))
    pairs = cos.shape[-1]
    if call.rotary_interleaved:
        x, y = rows[..., 0 : 2 * pairs : 2], rows[..., 1 : 2 * pairs : 2]
    else:
        x, y = rows[..., :pairs], rows[..., pairs : 2 * pairs]
    x[:], y[:] = x * cos - y * sin, x * sin + y * cos
    return rows


def _rounded(values: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype in LARGEST:
        values = values.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max)
    return values.to(dtype)


def _store(
    call: SimpleNamespace, rows: Tensor, cache: Tensor, sequence: int, scale: Tensor | None
) -> None:
    if is_quantised(cache) and scale is not None:
        scales = scale.expand(len(call.cache_seqlens), rows.shape[1])[sequence]
        rows = (rows.double() / scales.double()[:, None]).float()
    pages = [sequence] if call.block_table is None else call.block_table[sequence].tolist()
    for position, row in enumerate(_rounded(rows, cache.dtype), int(call.cache_seqlens[sequence])):
        entry, place = divmod(position, cache.shape[1])
        if 0 <= entry < len(pages) and 0 <= pages[entry] < len(cache):
            cache[pages[entry], place] = row
