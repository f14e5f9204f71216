"""Seeded calls of dense and sparse attention, with NaN wherever a kernel must not look."""

from __future__ import annotations

import math
from dataclasses import dataclass, fields, replace
from itertools import accumulate, count, islice
from typing import Any, Literal

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

import kernelcut
from kernelcut._ops.attention import reference
from kernelcut._ops.attention.verify import caches
from kernelcut._ops.sparse import scaled_rows
from kernelcut._runtime.dtypes import TORCH_DTYPES
from kernelcut._verify.witness import watched
from kernelcut.codegen.families.rows import ROW_LAYOUTS

Call = dict[str, Any]

_SPARE = 3  # rows and pages that no sequence owns
_ROW_GAP = 8
SENTINEL = 7.0
_FP8_GAIN = 4  # stored values are this much larger, and the descales undo it
_RAMP_NATS = 60


@dataclass(frozen=True)
class Scenario:
    lengths: tuple[tuple[int, int], ...]  # the queries and the keys of each sequence
    heads: tuple[int, int] = (4, 2)  # of q, and of k and v
    layout: Literal["packed", "padded"] | int = "packed"  # or a page size
    causal: bool = False
    window: tuple[int, int] | None = None
    softcap: float = 0.0
    scale: float | None = None
    alibi: bool = False
    sinks: bool = False
    lse_base: str = "e"
    num_splits: int = 0
    gaps: bool = False  # between the rows of q, k, v and out
    ramp: bool = False  # scores climb along the keys, so the running maximum keeps moving
    poison: bool = False  # NaN and inf in the last keys, which only some queries see
    latent: Literal["", "view", "q_v"] = ""  # v is the leading columns of k's rows
    top_k: int = 0  # makes the call sparse, with this many indices for each token
    slots: bool = False  # the indices name slots of the cache, not positions
    by_head: bool = False  # each KV head has indices of its own
    row_bytes: int = 0  # of cache rows that hold their descales, which vary by 1000 times
    token_scales: bool = False  # a quantised cache has a descale for each token and head

    @property
    def usual_queries(self) -> int:
        """Of a sequence, as a call reckons them from the rows of q, the spare ones included."""
        rows = sum(queries for queries, _ in self.lengths) + _SPARE
        return 1 if self.top_k else rows // len(self.lengths)

    def __str__(self) -> str:
        shown = {f.name: getattr(self, f.name) for f in fields(self)[1:]}
        shown = {name: value for name, value in shown.items() if value and value != "e"}
        lengths = " ".join(f"{q}x{k}" for q, k in self.lengths[:10])
        more = f" and {len(self.lengths) - 10} more" if len(self.lengths) > 10 else ""
        return f"queries x keys {lengths}{more}; " + " ".join(f"{n}={v}" for n, v in shown.items())


def make_call(
    scenario: Scenario,
    dtypes: tuple[str, str, str],
    head_dim: tuple[int, int],
    device: str,
    seed: int = 0,
) -> Call:
    """The keywords of a call. ``dtypes`` are those of q, of k and v, and of out."""
    generator = torch.Generator(device).manual_seed(seed)
    q_dtype, kv_dtype, out_dtype = (TORCH_DTYPES[name] for name in dtypes)
    converted_gain = caches.GAINS.get(dtypes[1])
    if converted_gain:
        kv_dtype = q_dtype
    if dtypes[1] == "nvfp4" and scenario.layout == "packed":  # it comes in pages alone
        scenario = replace(scenario, layout="padded")
    q_lens, k_lens = zip(*scenario.lengths, strict=True)
    (heads, kv_heads), batch = scenario.heads, len(q_lens)
    gap = _ROW_GAP * scenario.gaps

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=device)

    def uniform(low: float, high: float, *shape: int) -> Tensor:
        return torch.empty(shape, device=device).uniform_(low, high, generator=generator)

    def integers(values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=device)

    q = normal(sum(q_lens), heads, head_dim[0])
    k, v = (normal(sum(k_lens), kv_heads, dim) for dim in head_dim)
    k_starts, lengths = integers([0, *accumulate(k_lens)]), integers(list(k_lens))
    sequence = torch.repeat_interleave(lengths.long(), output_size=len(k))
    token = torch.arange(len(k), device=device)
    key = token - k_starts[sequence]
    if scenario.ramp:
        direction = normal(head_dim[0]).sign()
        q += direction
        k += direction * (key / lengths[sequence] * _RAMP_NATS / head_dim[0] ** 0.5)[:, None, None]
    if scenario.poison:
        from_end = (lengths[sequence] - key)[:, None, None]
        for values, at, value in ((k, 1, math.nan), (v, 2, math.inf), (v, 3, math.nan)):
            values.masked_fill_(from_end == at, value)

    call: Call = {
        "cu_seqlens_q": integers([0, *accumulate(q_lens)]),
        "max_seqlen_q": max(q_lens),
        "max_seqlen_k": max(k_lens),
        "causal": scenario.causal,
        "window_size": scenario.window,
        "softcap": scenario.softcap,
        "softmax_scale": scenario.scale,
        "lse_base": scenario.lse_base,
        "num_splits": scenario.num_splits,
        "return_softmax_lse": True,
    }
    slots: tuple[int, ...]
    index: tuple[Tensor, ...]
    if scenario.layout == "packed":
        slots, index = (len(k) + _SPARE,), (token,)
        call["cu_seqlens_k"] = k_starts
    elif scenario.layout == "padded":
        slots, index = (batch, max(k_lens) + _SPARE), (sequence, key)
        call["seqused_k"] = lengths
    else:
        table, pages = _shuffled_table(lengths, scenario.layout, generator)
        slots = (pages, scenario.layout)
        index = (table[sequence, key // scenario.layout].long(), key % scenario.layout)
        call |= {"seqused_k": lengths, "block_table": table}

    q_rows = (torch.arange(len(q), device=device),)
    call["q"] = _stored(q, q_dtype, (len(q) + _SPARE,), q_rows, gap)
    call["k"], call["v"] = (_stored(values, kv_dtype, slots, index, gap) for values in (k, v))
    for name in ("q", "k", "v"):
        if call[name].element_size() == 1:
            call[f"{name}_descale"] = uniform(0.6, 1.4, batch, kv_heads) / _FP8_GAIN
    whole_keys = call["k"]
    if scenario.latent:
        call["v"] = whole_keys[..., : head_dim[1]]
    if scenario.latent == "q_v":
        call["q_v"] = call["q"][..., : head_dim[1]]
        if scenario.scale is None and not scenario.top_k:
            call["softmax_scale"] = head_dim[0] ** -0.5
        call["q"], call["k"] = (call[name][..., head_dim[1] :] for name in ("q", "k"))
    if scenario.row_bytes:
        stored = ROW_LAYOUTS[scenario.row_bytes]
        group = min(stored.group_dims, 64)
        gains = 0.001 ** uniform(0, 1, *slots, kv_heads, head_dim[0] // group) / _FP8_GAIN
        rows = whole_keys.float() * gains.repeat_interleave(group, dim=-1)
        rows = torch.nn.functional.pad(rows, (0, stored.dims - head_dim[0]))
        call["k"] = call["v"] = scaled_rows.pack(rows, stored)
        del call["k_descale"], call["v_descale"]
    if converted_gain:
        caches.convert(call, dtypes[1])
        for name in ("k_descale", "v_descale"):
            call[name] = uniform(0.6, 1.4, batch, kv_heads) / converted_gain
    if scenario.token_scales:
        # V's vary by more than fp16 weights could hold. Those of unused slots are NaN.
        for name, spread in (("k_descale", 0.25), ("v_descale", 1e-9)):
            drawn = call[name].max() * spread ** uniform(0, 1, len(k), kv_heads)
            scales = torch.full((*slots, kv_heads), math.nan, device=device)
            scales[index] = drawn.masked_fill(v.isnan().any(-1), math.nan)
            call[name] = scales if len(slots) == 2 else scales[None]
    if scenario.alibi:
        call["alibi_slopes"] = uniform(0.002, 0.1, batch, heads)
    if scenario.sinks:
        call["s_aux"] = uniform(-1, 6, heads).to(out_dtype)

    shape = (len(q) + _SPARE, heads, head_dim[1] + gap)
    call["out"] = torch.full(shape, SENTINEL, dtype=out_dtype, device=device)[..., : head_dim[1]]
    call["out"][: len(q)] = math.nan
    if scenario.top_k:
        slot_of_key = index[-1] + (index[0] * slots[-1] if len(index) > 1 else 0)
        _make_sparse(call, scenario, slot_of_key, generator)
    return call


def _draw_indices(
    rows: int, scenario: Scenario, slot_of_key: Tensor, generator: torch.Generator
) -> Tensor:
    """Every third token has -1 among its indices, and every seventh has nothing else."""
    device = slot_of_key.device
    q_lens, k_lens = torch.tensor(scenario.lengths, device=device).T
    sequence = torch.repeat_interleave(q_lens)
    lengths, token = k_lens[sequence, None], torch.arange(len(sequence), device=device)[:, None]
    width = max(int(k_lens.max()), scenario.top_k)
    draws = torch.rand((len(token), width), generator=generator, device=device)
    chosen = (draws + (torch.arange(width, device=device) >= lengths)).argsort()
    skipped = (chosen >= lengths) | ((token % 3 == 1) & (draws < 0.4)) | (token % 7 == 6)
    if scenario.slots:
        first_keys = (k_lens.cumsum(0) - k_lens)[sequence, None]
        chosen = slot_of_key[(first_keys + chosen).masked_fill(skipped, 0)]
    # What lies beyond a row, and the rows of no sequence, must not be used.
    indices = torch.zeros((rows, width + 1), dtype=torch.int32, device=device)
    indices[: len(token), :width] = chosen.masked_fill(skipped, -1)
    return indices


def _make_sparse(
    call: Call, scenario: Scenario, slot_of_key: Tensor, generator: torch.Generator
) -> None:
    draws = (_draw_indices(len(call["q"]), scenario, slot_of_key, generator) for _ in count())
    indices = (
        torch.stack([*islice(draws, scenario.heads[1])], 1) if scenario.by_head else next(draws)
    )
    call["indices"] = indices[..., : scenario.top_k]

    for name in ("max_seqlen_q", "max_seqlen_k", "causal", "window_size", "softcap"):
        del call[name]
    if scenario.slots:
        for name in ("cu_seqlens_q", "cu_seqlens_k", "seqused_k", "block_table"):
            call.pop(name, None)
        for name in call.keys() & {"q", "q_v", "indices", "out"}:
            call[name] = call[name][: sum(queries for queries, _ in scenario.lengths)]
        for name in call.keys() & {"k_descale", "v_descale"}:
            call[name] = call[name][0]


def _shuffled_table(
    lengths: Tensor, page_size: int, generator: torch.Generator
) -> tuple[Tensor, int]:
    """A column slice whose unused entries are far out of range, and the number of pages."""
    needed = (lengths + page_size - 1) // page_size
    columns = torch.arange(int(needed.max()) + _SPARE, dtype=torch.int32, device=lengths.device)
    table = torch.where(columns % 2 == 0, -1, 1 << 30).int().repeat(len(lengths), 1)
    pages = int(needed.sum()) + _SPARE
    order = torch.randperm(pages, generator=generator, device=lengths.device)
    table[columns < needed[:, None]] = order[_SPARE:].int()
    return table[:, :-1], pages


def _stored(
    values: Tensor, dtype: torch.dtype, slots: tuple[int, ...], index: tuple[Tensor, ...], gap: int
) -> Tensor:
    """Scatters rows into a tensor that is otherwise all ones in binary: NaN in every dtype."""
    _, heads, dim = values.shape
    size = dtype.itemsize
    shape = (*slots, heads, (dim + gap) * size)
    raw = torch.full(shape, 0xFF, dtype=torch.uint8, device=values.device)
    if len(values):
        rounded = (values * _FP8_GAIN if size == 1 else values).to(dtype)
        if dtype == torch.float8_e4m3fn:  # it has no inf, and a cast may saturate
            rounded.view(torch.uint8).masked_fill_(values.isinf(), 0xFF)
        raw[..., : dim * size][index] = rounded.view(torch.uint8)
    return raw.view(dtype)[..., :dim]


def attend(call: Call) -> Any:
    if "indices" in call:
        return watched(kernelcut.sparse_attention, **call)
    return watched(kernelcut.flash_attn_varlen_func, **call)


def expected_of(call: Call) -> reference.Expected:
    if call["q"].is_xpu:  # not every Intel GPU has float64
        call = tree_map_only(Tensor, Tensor.cpu, call)
    return (reference.sparse_attention if "indices" in call else reference.attention)(**call)


def run_and_compare(call: Call) -> list[str]:
    """Makes a call of ``make_call``, and says what is wrong with its results."""
    result = attend(call)
    return wrong_with(call, result, expected_of(call))


def wrong_with(call: Call, result: Any, expected: reference.Expected) -> list[str]:
    out, lse = result if call.get("return_softmax_lse") else (result, None)
    compared = tree_map_only(Tensor, lambda each: each.to(expected.out.device), (out, lse))
    problems = [str(each) for each in reference.compare(expected, *compared)]
    first, end = expected.q_starts[0], expected.q_starts[-1]
    if lse is not None and (torch.cat([lse[:, :first], lse[:, end:]], dim=1) != -math.inf).any():
        problems.append("the LSE of rows that belong to no sequence is not -inf")
    if "out" not in call:
        if torch.cat([out[:first], out[end:]]).count_nonzero():
            problems.append("rows of a new out that belong to no sequence are not zeros")
        return problems

    if out.data_ptr() != call["out"].data_ptr():
        problems.append("the result is not the out that was given")
    out = call["out"]
    whole = out.as_strided((end + _SPARE, out.shape[1], out.stride(1)), out.stride())
    written = whole != SENTINEL
    written[first:end, :, : out.shape[-1]] = False
    if written.any():
        problems.append("out was written beyond its head dim, or in rows of no sequence")
    return problems
