"""The calls that prove a cache kernel's writes and gathers of rows with their own descales."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from kernelcut._ops.scaled_cache import api, reference
from kernelcut._verify.forms import Api
from kernelcut._verify.manners import in_every_manner
from kernelcut._verify.witness import Check, watched
from kernelcut.codegen.families.dims import LATENT_DIMS
from kernelcut.codegen.families.rows import ROW_LAYOUTS, SCALED_ROWS, RowLayout

_FILLER = 0x5A  # of every byte that must be left alone
_LENGTHS = (70, 0, 1, 33)
_SOURCES = (torch.bfloat16, torch.float16, torch.float32)


def apis() -> list[Api]:
    slots = {"slot_mapping": ("int32", "int64")}
    refused = ("host_cache", "host_row_ids", "device_row_ids", "is_ue8m0", "use_fnuz")
    exempt = (*refused, "max_gather_len")
    rigid: dict[str, Any] = {"rigid": ("kv_cache", "k_cache", "src_cache"), "exempt": exempt}
    return [
        Api(api.concat_and_cache_mla, slots, written=("kv_cache",), **rigid),
        Api(api.cp_gather_and_upconvert_fp8_kv_cache, written=("dst",), **rigid),
        Api(api.indexer_k_quant_and_cache, slots, written=("kv_cache",), **rigid),
        Api(api.cp_gather_indexer_k_quant_cache, written=("dst_k", "dst_scale"), **rigid),
        Api(api.quantize_and_insert_k_cache, slots, written=("k_cache",), **rigid),
        Api(api.dequantize_and_gather_k_cache, written=("out",), **rigid),
    ]


def checks(device: str) -> Iterator[Check]:
    kinds: dict[str, Callable[[_Case], list[str]]] = {
        f"{size}-byte rows": partial(_whole_rows if each.dims == LATENT_DIMS else _latents, each)
        for size, each in ROW_LAYOUTS.items()
    }
    for name, faults in (kinds | {"indexer": _indexer}).items():
        for seed, page in enumerate((64, 2, 1, 5, 16, 64)):
            check = Check(f"{name}, pages of {page}", partial(faults, _Case(device, page, seed)))
            yield check
            if page == 16:
                yield from in_every_manner(check, device)
    for seed in range(3):
        without_rope = partial(_latents, SCALED_ROWS, _Case(device, 16, seed), LATENT_DIMS)
        yield Check("656-byte rows with no rope dims", without_rope)
        yield Check("plain latent rows", partial(_plain, _Case(device, 16, seed)))


@dataclass(frozen=True)
class _Case:
    """Sequences of _LENGTHS in shuffled pages. The seed also picks the form of each argument."""

    device: str
    page: int
    seed: int

    def generator(self) -> torch.Generator:
        return torch.Generator().manual_seed(self.seed)

    def ints(self, values: Any) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def table(self) -> Tensor:
        width = -(-max(_LENGTHS) // self.page)
        pages = torch.randperm(len(_LENGTHS) * width, generator=self.generator())
        return pages.view(-1, width).to(self.device, torch.int32)

    def slots(self) -> Tensor:
        """With a token to skip at the end."""
        every = self.table()[..., None] * self.page + self.ints(range(self.page))
        own = [row.flatten()[:length] for row, length in zip(every, _LENGTHS, strict=True)]
        return torch.cat([*own, self.ints([-1])]).to(torch.int32 if self.seed % 2 else torch.int64)

    def values(self, dims: int) -> Tensor:
        """A token has no slot, one is zero, one has a NaN, and magnitudes vary by 10^9."""
        generator, tokens = self.generator(), sum(_LENGTHS) + 2
        gains = 10 ** (9 * torch.rand(tokens, dims // 32, generator=generator) - 6)
        values = torch.randn(tokens, dims, generator=generator) * gains.repeat_interleave(32, dim=1)
        values[3], values[4], values[5, 7] = 0, 448 / 4, torch.nan
        return values.to(self.device, _SOURCES[self.seed % 3])

    def filled(self, *shape: int, dtype: torch.dtype = torch.uint8) -> Tensor:
        size = (*shape[:-1], shape[-1] * dtype.itemsize)
        return torch.full(size, _FILLER, dtype=torch.uint8, device=self.device).view(dtype)

    def caches(self, slot_bytes: int) -> tuple[Tensor, Tensor]:
        """One for the kernel, and one for the reference. Their pages are padded."""
        both = self.filled(2, self.table().numel(), self.page * slot_bytes + 16 * self.seed)
        pages = torch.unflatten(both[..., : self.page * slot_bytes], 2, (self.page, slot_bytes))
        return pages[0], pages[1]


def _differences(name: str, got: Tensor, wanted: Tensor) -> list[str]:
    """A NaN may have any sign and payload."""
    if got.dtype == torch.uint8:
        wrong = (got != wanted) & ((got & wanted & 0x7F) != 0x7F)
    else:
        wrong = (got.float() != wanted.float()) & ~(got.float().isnan() & wanted.float().isnan())
    places = wrong.nonzero()
    return [f"{name} differs in {len(places)} elements, first at {p.tolist()}" for p in places[:1]]


def _latents(layout: RowLayout, case: _Case, dims: int | None = None) -> list[str]:
    values, slots = case.values(dims or layout.dims), case.slots()
    cache, wanted = case.caches(layout.slot_bytes)
    parts = values[:, :LATENT_DIMS], values[:, LATENT_DIMS:]
    watched(api.concat_and_cache_mla, *parts, cache, slots, "fp8_ds_mla")
    reference.concat_rows(*parts, wanted, slots)

    skipped = [length // 3 * (case.seed % 2) for length in _LENGTHS]
    starts = [0, *accumulate(a - b for a, b in zip(_LENGTHS, skipped, strict=True))]
    out, right = case.filled(2, starts[-1], values.shape[1], dtype=torch.bfloat16)
    where, batch = (case.table(), case.ints(starts[:-1])), len(_LENGTHS)
    first = case.ints(skipped) if case.seed % 2 else None
    watched(api.cp_gather_and_upconvert_fp8_kv_cache, wanted, out, *where, batch, first)
    reference.gather_rows(wanted, right, *where, batch, first)
    return _differences("kv_cache", cache, wanted) + _differences("dst", out, right)


def _whole_rows(layout: RowLayout, case: _Case) -> list[str]:
    values, slots = case.values(layout.dims), case.slots()
    cache, wanted = case.caches(layout.slot_bytes)
    if case.seed == 1 and layout.rope_dims:
        parts = values[:, : layout.fp8_dims], values[:, None, layout.fp8_dims :]
        watched(api.concat_and_cache_mla, *parts, cache[:, :, None], slots, "fp8_ds_mla")
    elif case.seed % 2:
        flat = {"block_size": None if case.page == 64 else case.page}
        flat["bytes_per_token"] = layout.slot_bytes
        watched(api.quantize_and_insert_k_cache, values, cache.flatten(1), slots, **flat)
    else:
        watched(api.quantize_and_insert_k_cache, values, cache, slots)
    reference.insert_rows(values, wanted, slots)

    out, right = case.filled(2, len(_LENGTHS), max(_LENGTHS) + 9, 512, dtype=torch.bfloat16)
    lengths, table = case.ints(_LENGTHS), case.table()
    last = (lengths + 1) // 2 if case.seed % 2 else None
    sizes: dict[str, Any] = {"block_size": case.page, "offset": case.seed}
    watched(api.dequantize_and_gather_k_cache, out, wanted, lengths, last, table, **sizes)
    reference.gather_last_rows(right, wanted, lengths, last, table, **sizes)
    return _differences("k_cache", cache, wanted) + _differences("out", out, right)


def _indexer(case: _Case) -> list[str]:
    dims, group = ((128, 128), (64, 64), (32, 128), (256, 64), (128, 128), (128, 32))[case.seed]
    groups, rounds = -(-dims // group), case.seed % 2 == 0
    values, slots, (cache, wanted) = case.values(dims), case.slots(), case.caches(dims + 4 * groups)
    watched(api.indexer_k_quant_and_cache, values, cache, slots, group, "ue8m0" if rounds else None)
    reference.insert_index_keys(values, wanted, slots, group, rounds)

    rows, where = sum(_LENGTHS) + 3, (case.table(), case.ints([0, *accumulate(_LENGTHS)]))
    keys, right_keys = case.filled(2, rows, dims, dtype=torch.float8_e4m3fn)
    both = case.filled(2, rows, 4 * groups)
    scales, right_scales = both.view(torch.float32)[..., 0] if rounds else both
    watched(api.cp_gather_indexer_k_quant_cache, wanted, keys, scales, *where)
    reference.gather_index_keys(wanted, right_keys, right_scales, *where)
    gathered = _differences("dst_k", keys, right_keys) + _differences("dst_scale", *both)
    return _differences("kv_cache", cache, wanted) + gathered


def _plain(case: _Case) -> list[str]:
    """As they are, under a scale, and with the scale skipped."""
    values, slots = case.values(576).clamp(-100, 100), case.slots()
    dtype = torch.float8_e4m3fn if case.seed else values.dtype
    cache, wanted = case.filled(2, case.table().numel(), case.page, 576, dtype=dtype)
    options = ("fp8", values.new_full((1,), 0.5), case.seed == 2) if case.seed else ()
    watched(api.concat_and_cache_mla, values[:, :512], values[:, 512:], cache, slots, *options)
    stored = (values * (2 if case.seed == 1 else 1)).to(dtype).view(torch.uint8)
    wanted.view(torch.uint8).flatten(0, 1)[slots[:-1]] = stored[:-2]
    return _differences("kv_cache", cache, wanted)
