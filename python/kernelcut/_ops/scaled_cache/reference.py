"""These writes and gathers in plain torch. Kernels must match them exactly."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from kernelcut._ops.sparse import scaled_rows
from kernelcut.codegen.families.cache.scaled import EXPONENT_ROWS, INDEXER_PAGES, SCALED_ROWS


def write(
    layout: int,
    values: Tensor,
    cache: Tensor,
    slot_mapping: Tensor,
    rope: Tensor | None = None,
    block_size: int = 0,
    quant_block_size: int = 0,
    powers_of_two: bool = False,
) -> None:
    rows = torch.cat([part.flatten(1) for part in (values, rope) if part is not None], dim=1)
    dims, parts = rows.shape[1], tuple[Tensor, ...]()
    if layout == SCALED_ROWS:
        parts = (scaled_rows.pack(rows, as_written=True),)
    elif layout == EXPONENT_ROWS:
        parts = scaled_rows.exponent_rows(rows)
    else:
        group = min(quant_block_size, dims)
        parts = scaled_rows.quantise(rows, group, scaled_rows.LEAST_MAXIMUM, powers_of_two)
    targets = _parts_of(cache, layout, block_size, dims)
    pages, page_size = targets[0].shape[:2]
    used = (slot_mapping >= 0) & (slot_mapping < pages * page_size)
    slots = slot_mapping[used]
    for target, part in zip(targets, parts, strict=True):
        target[slots // page_size, slots % page_size] = part.view(torch.uint8)[: len(used)][used]


def gather(
    layout: int,
    cache: Tensor,
    out: Tensor,
    block_table: Tensor,
    starts_or_lengths: Tensor,
    dst_scale: Tensor | None = None,
    seq_starts: Tensor | None = None,
    gather_lens: Tensor | None = None,
    batch_size: int = 0,
    block_size: int = 0,
    offset: int = 0,
) -> None:
    parts = _parts_of(cache, layout, block_size, out.shape[-1])
    page_size, numbers = parts[0].shape[1], starts_or_lengths.tolist()

    def runs() -> Iterator[tuple[int, slice]]:
        """Each sequence's first key, and its rows."""
        if layout == EXPONENT_ROWS:
            counts = numbers if gather_lens is None else gather_lens.tolist()
            for length, count in zip(numbers, counts, strict=False):
                yield length - count, slice(offset, offset + count)
            return
        starts = numbers if layout == INDEXER_PAGES else [*numbers[:batch_size], len(out)]
        for index in range(len(starts) - 1):
            yield 0 if seq_starts is None else int(seq_starts[index]), slice(*starts[index:][:2])

    for sequence, (first, rows) in enumerate(runs()):
        keys = first + torch.arange(rows.stop - rows.start, device=cache.device)
        stored = [
            part[block_table[sequence, keys // page_size], keys % page_size] for part in parts
        ]
        if dst_scale is not None:
            out.view(torch.uint8)[rows] = stored[0]
            dst_scale[rows] = stored[1].view(dst_scale.dtype).view_as(dst_scale[rows])
        else:
            pages_of_one = torch.cat(stored, dim=1)[:, None]
            target = out[sequence] if layout == EXPONENT_ROWS else out
            target[rows] = scaled_rows.unpack(pages_of_one)[:, 0].to(out.dtype)


def _parts_of(cache: Tensor, layout: int, block_size: int, dims: int) -> tuple[Tensor, ...]:
    """Views [pages, page size, bytes] of the rows, and of the descales if those lie apart."""
    if layout == SCALED_ROWS:
        return (cache.view(torch.uint8).flatten(2),)
    if layout == INDEXER_PAGES:
        return scaled_rows.split_pages(cache, dims)
    used = cache.flatten(1)[:, : block_size * scaled_rows.EXPONENT_BYTES]
    return scaled_rows.split_pages(
        torch.unflatten(used, 1, (block_size, -1)), scaled_rows.EXPONENT_ROW_BYTES
    )
