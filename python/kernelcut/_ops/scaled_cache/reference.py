"""These writes and gathers in plain torch, each named as its call. Kernels must match exactly."""

from __future__ import annotations

from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor

from kernelcut._ops.sparse import scaled_rows
from kernelcut.codegen.families.rows import EXPONENT_ROWS, INDEX_KEYS, ROW_LAYOUTS, RowLayout


def concat_rows(kv_c: Tensor, k_pe: Tensor, kv_cache: Tensor, slot_mapping: Tensor) -> None:
    layout = ROW_LAYOUTS[kv_cache.shape[-1]]
    rows = torch.cat([kv_c.flatten(1), k_pe.flatten(1)], dim=1)
    rows = torch.nn.functional.pad(rows, (0, layout.dims - rows.shape[1]))
    _write(rows, kv_cache, layout, slot_mapping)


def insert_rows(
    k: Tensor,
    k_cache: Tensor,
    slot_mapping: Tensor,
    block_size: int | None = None,
    bytes_per_token: int | None = None,
) -> None:
    _write(k.flatten(1), *_pages(k_cache, block_size, bytes_per_token), slot_mapping)


def insert_index_keys(
    k: Tensor, kv_cache: Tensor, slot_mapping: Tensor, quant_block_size: int, powers_of_two: bool
) -> None:
    dims = k.shape[-1]
    layout = replace(INDEX_KEYS, fp8_dims=dims, group_dims=min(quant_block_size, dims))
    _write(k.flatten(1), kv_cache, layout, slot_mapping, powers_of_two)


def gather_rows(
    src_cache: Tensor,
    dst: Tensor,
    block_table: Tensor,
    workspace_starts: Tensor,
    batch_size: int,
    seq_starts: Tensor | None = None,
) -> None:
    layout = ROW_LAYOUTS[src_cache.shape[-1]]
    starts = [*workspace_starts.tolist()[:batch_size], len(dst)]
    for sequence, (start, end) in enumerate(pairwise(starts)):
        first = 0 if seq_starts is None else int(seq_starts[sequence])
        parts = _read(src_cache, layout, block_table[sequence], first, end - start)
        dst[start:end] = scaled_rows.descale(parts, layout)[:, : dst.shape[-1]]


def gather_last_rows(
    out: Tensor,
    k_cache: Tensor,
    seq_lens: Tensor,
    gather_lens: Tensor | None,
    block_table: Tensor,
    block_size: int,
    offset: int,
) -> None:
    cache, layout = _pages(k_cache, block_size)
    counts = (seq_lens if gather_lens is None else gather_lens).tolist()
    for sequence, (length, count) in enumerate(zip(seq_lens.tolist(), counts, strict=False)):
        parts = _read(cache, layout, block_table[sequence], length - count, count)
        rows = scaled_rows.descale(parts, layout)
        out[sequence, offset : offset + count] = rows[:, : out.shape[-1]]


def gather_index_keys(
    kv_cache: Tensor, dst_k: Tensor, dst_scale: Tensor, block_table: Tensor, cu_seq_lens: Tensor
) -> None:
    dims = dst_k.shape[-1]
    layout = replace(INDEX_KEYS, fp8_dims=dims, group_dims=4 * dims // (kv_cache.shape[-1] - dims))
    for sequence, (start, end) in enumerate(pairwise(cu_seq_lens.tolist())):
        keys, scales, _ = _read(kv_cache, layout, block_table[sequence], 0, end - start)
        dst_k.view(torch.uint8)[start:end] = keys
        dst_scale[start:end] = scales.view(dst_scale.dtype).view_as(dst_scale[start:end])


def _pages(
    cache: Tensor, block_size: int | None, slot_bytes: int | None = None
) -> tuple[Tensor, RowLayout]:
    """A cache that may come as [pages, bytes], with a dim for its slots."""
    if cache.dim() > 2:
        return cache, ROW_LAYOUTS[cache.shape[-1]]
    slot_bytes = slot_bytes or EXPONENT_ROWS.slot_bytes
    slots = block_size or cache.shape[1] // slot_bytes
    return torch.unflatten(cache[:, : slots * slot_bytes], 1, (slots, -1)), ROW_LAYOUTS[slot_bytes]


def _write(
    rows: Tensor, cache: Tensor, layout: RowLayout, slots: Tensor, powers_of_two: bool = True
) -> None:
    pages, page_size = cache.shape[:2]
    used = (slots >= 0) & (slots < pages * page_size)
    places = slots[used] // page_size, slots[used] % page_size
    stored = scaled_rows.quantise(rows[: len(slots)][used], layout, powers_of_two)
    for part, its_bytes in zip(scaled_rows.parts_of(cache.flatten(2), layout), stored, strict=True):
        part[places] = its_bytes


def _read(cache: Tensor, layout: RowLayout, pages: Tensor, first: int, count: int) -> list[Tensor]:
    keys, page_size = first + torch.arange(count, device=cache.device), cache.shape[1]
    places = pages[keys // page_size], keys % page_size
    return [part[places] for part in scaled_rows.parts_of(cache.flatten(2), layout)]
