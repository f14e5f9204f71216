"""Attention in float64, with the one tolerance that verify, the tests and the benchmarks share.

The tolerance is worked out for each element from the number formats and the data, so it holds no
tuned constant for a dtype or a shape:

- A score carries the error of an fp32 dot product. Under an FP8 query on a GPU, the tensor cores
  keep only 13 fractional bits of each sum.
- A softmax weight carries its score's error, and one rounding to the output's precision.
- Where V has a scale for each token, what is rounded is the weight times that scale.
- The errors of different weights are independent, so they add up as a root sum of squares. That
  keeps the bound far below what one wrong key among hundreds would change.
- The output is rounded once.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from typing import Any

import torch
from torch import Tensor

from kernelcut._ops.attention.masks import Masks, Seen
from kernelcut._ops.cache import nvfp4
from kernelcut._ops.sparse import scaled_rows
from kernelcut._runtime.dtypes import USUAL_OUTPUT, is_quantised
from kernelcut.codegen.families.dims import LATENT_DIMS

_FP32_STEP = 2.0**-23
_FP32_MAX = torch.finfo(torch.float32).max
_FP8_SUM_STEP = 2.0**-13
# Independent roundings pass this multiple of their bounds' root sum of squares less than once in
# 10^10.
_SPREAD = 4.0
_SCORES_AT_ONCE = 1 << 23


@dataclass(frozen=True)
class Expected:
    """The right results for ``rows`` of q, and how far from them a kernel may be."""

    rows: Tensor  # [R]
    out: Tensor  # [R, H, Dv]
    lse: Tensor  # [R, H]
    out_tolerance: Tensor
    lse_tolerance: Tensor
    q_starts: list[int]


@dataclass(frozen=True)
class Mismatch:
    """The worst element of a wrong result. ``row`` counts from the start of its sequence."""

    tensor: str
    sequence: int
    row: int
    head: int
    dim: int | None
    got: float
    wanted: float
    tolerance: float
    wrong_share: float
    extent: str

    def __str__(self) -> str:
        dim = "" if self.dim is None else f", dim {self.dim}"
        return (
            f"{self.tensor}[sequence {self.sequence}, row {self.row}, head {self.head}{dim}] is "
            f"{self.got:.7g}, wanted {self.wanted:.7g} within {self.tolerance:.2g}; "
            f"{self.wrong_share:.3%} of its elements are wrong: {self.extent}"
        )


@dataclass(frozen=True)
class _Rules:
    """What is the same for every sequence of a call."""

    scale: float
    softcap: float
    sum_step: float
    out_format: torch.finfo
    weight_floor: float


@torch.no_grad()
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    block_table: Tensor | None = None,
    q_v: Tensor | None = None,
    indices: Tensor | None = None,
    softmax_scale: float | None = None,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    s_aux: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    out: Tensor | None = None,
    lse_base: str = "e",
    sequences: Iterable[int] | None = None,
    rows: Iterable[int] | None = None,
    max_seqlen_q: int = 0,
    max_seqlen_k: int = 0,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    scheduler_metadata: Tensor | None = None,
    **mask_arguments: Any,
) -> Expected:
    """Takes the keywords of ``flash_attn_varlen_func``, and reads only the dtype of ``out``.

    ``sequences`` and ``rows`` (of q) narrow the work to a sample. ``indices`` are each row's keys.
    """
    q_starts = cu_seqlens_q.tolist()
    batch, heads, kv_heads = len(q_starts) - 1, q.shape[1], k.shape[-2]
    masks = Masks(**mask_arguments)
    out_dtype = out.dtype if out is not None else USUAL_OUTPUT.get(q.dtype, q.dtype)
    weight_format = torch.finfo(torch.float16 if is_quantised(v) else v.dtype)
    queries = (q,) if q_v is None else (q, q_v)
    score_dims = sum(part.shape[-1] for part in queries)
    rules = _Rules(
        scale=score_dims**-0.5 if softmax_scale is None else softmax_scale,
        softcap=softcap,
        sum_step=_FP8_SUM_STEP if is_quantised(q) and q.is_cuda else _FP32_STEP,
        out_format=torch.finfo(out_dtype),
        weight_floor=weight_format.tiny * weight_format.eps / 2,
    )

    def table(values: Tensor | None, width: int) -> Sequence[Tensor | None]:
        return [None] * batch if values is None else values.double().expand(batch, width).unbind()

    q_scales, k_scales, v_scales = (
        table(descale if is_quantised(operand) and not _is_by_token(descale) else None, kv_heads)
        for operand, descale in ((q, q_descale), (k, k_descale), (v, v_descale))
    )
    slopes, sinks = table(alibi_slopes, heads), table(None if masks.cp_rank else s_aux, heads)
    layout = _Layout(k, cu_seqlens_k, seqused_k, block_table)

    chosen: list[int] = []
    parts: list[tuple[Tensor, ...]] = []
    for s, its_rows in _chosen_rows(q_starts, sequences, rows):
        k_len = layout.lengths[s]
        to_position = masks.length(s, k_len) - q_starts[s + 1]
        step = max(1, _SCORES_AT_ONCE // (heads * max(k_len, 1))) if indices is None else 1
        for chunk in (its_rows[i : i + step] for i in range(0, len(its_rows), step)):
            near = masks.near_keys(s, chunk[0] + to_position, chunk[-1] + to_position, k_len)
            tokens = torch.tensor(chunk, device=q.device)
            if indices is None:
                keys = torch.arange(near.start, near.stop, device=q.device)
            else:
                named = indices[chunk[0]].long()
                keys = named[named != -1]
            at = layout.index(s, keys)
            joined = torch.cat([_gather(part, (tokens,)) for part in queries], dim=-1)
            grouped = torch.unflatten(joined, 1, (kv_heads, -1))
            scored = _scaled(_cached(k, k_descale, at).transpose(0, 1), k_scales[s])
            values = _scaled(_cached(v, v_descale, at).transpose(0, 1), v_scales[s])
            parts.append(
                _attend(
                    _scaled(grouped.permute(1, 2, 0, 3), q_scales[s]),
                    scored if q_v is None else torch.cat([scored, values], dim=-1),
                    values,
                    masks.seen(s, q_starts[s], tokens, tokens + to_position, keys, k_len),
                    slopes[s],
                    sinks[s],
                    rules,
                    _value_gains(v, v_descale, at),
                )
            )
        chosen += its_rows
    if not parts:
        raise ValueError("the reference needs at least one row to compute")

    result, lse, out_tolerance, lse_tolerance = (torch.cat(p) for p in zip(*parts, strict=True))
    per_nat = math.log2(math.e) if lse_base == "2" else 1.0
    tokens = torch.tensor(chosen, device=q.device)
    lse = (lse * per_nat).clamp(max=_FP32_MAX)
    return Expected(tokens, result, lse, out_tolerance, lse_tolerance * per_nat, q_starts)


def sparse_attention(q: Tensor, k: Tensor, v: Tensor, indices: Tensor, **call: Any) -> Expected:
    """Takes the arguments of ``kernelcut.sparse_attention``."""
    if (lengths := call.pop("gather_kv_valid_length", None)) is not None:
        indices = indices.clone()
        for row, length in zip(indices, lengths.tolist(), strict=True):
            row[..., max(length, 0) :] = -1
    if scaled_rows.is_cache(k):
        k = scaled_rows.unpack(k)
        first = 0 if call.get("q_v") is None else LATENT_DIMS
        k, v = k[..., first : first + q.shape[-1]], k[..., :LATENT_DIMS]
    if indices.dim() == 3 and indices.shape[1] > 1:
        return _sparse_by_kv_head(q, k, v, indices, call)
    if call.get("cu_seqlens_q") is None:  # one sequence, whose positions are the cache's slots
        slots = math.prod(k.shape[:-2])
        call["cu_seqlens_q"] = indices.new_tensor([0, len(q)])
        if k.dim() == 3:
            call["cu_seqlens_k"] = indices.new_tensor([0, slots])
        else:
            call["seqused_k"] = indices.new_tensor([slots])
            call["block_table"] = torch.arange(len(k), device=k.device)[None]
    return attention(q, k, v, indices=indices.flatten(1), **call)


def _sparse_by_kv_head(
    q: Tensor, k: Tensor, v: Tensor, indices: Tensor, call: dict[str, Any]
) -> Expected:
    kv_heads = k.shape[-2]
    head_axes = {"q": -2, "k": -2, "v": -2, "indices": -2, "q_v": -2}
    head_axes |= {"k_descale": -1, "v_descale": -1, "s_aux": -1}

    def share(name: str, value: Any, kv_head: int) -> Any:
        axis = head_axes.get(name)
        if axis is None or value is None or value.dim() == 0 or value.shape[axis] == 1:
            return value
        return value.chunk(kv_heads, axis)[kv_head]

    whole = {**call, "q": q, "k": k, "v": v, "indices": indices}
    parts = [
        sparse_attention(**{name: share(name, value, kv_head) for name, value in whole.items()})
        for kv_head in range(kv_heads)
    ]
    by_head = ("out", "lse", "out_tolerance", "lse_tolerance")
    joined: dict[str, Any] = {n: torch.cat([getattr(p, n) for p in parts], dim=1) for n in by_head}
    return replace(parts[0], **joined)


def compare(expected: Expected, out: Tensor, lse: Tensor | None = None) -> list[Mismatch]:
    """What is wrong with a call's whole ``out`` and ``lse``: nothing, when the list is empty."""
    checks = [("out", out, expected.out, expected.out_tolerance)]
    if lse is not None:
        checks.append(("lse", lse.T, expected.lse, expected.lse_tolerance))
    mismatches = []
    for name, result, wanted, tolerance in checks:
        got = result[expected.rows].double()
        error = (got - wanted).abs()
        right = (error <= tolerance) | (got == wanted) | (wanted.isnan() & ~got.isfinite())
        if not right.all():
            excess = (error / tolerance).nan_to_num(nan=math.inf).masked_fill(right, -1)
            mismatches.append(_worst(name, expected, got, wanted, tolerance, excess))
    return mismatches


def _is_by_token(descale: Tensor | None) -> bool:
    return descale is not None and descale.dim() == 3


def _cached(cache: Tensor, descale: Tensor | None, index: tuple[Tensor, ...]) -> Tensor:
    """Rows of K or V, times the scales that are theirs alone."""
    if nvfp4.is_cache(cache):
        values, block_scales = nvfp4.split(cache)
        return nvfp4.unpack(values[index], block_scales[index]).double()
    rows = _gather(cache, index)
    scales = _token_scales(cache, descale, index)
    return rows if scales is None else rows * scales[..., None]


def _token_scales(
    cache: Tensor, descale: Tensor | None, index: tuple[Tensor, ...]
) -> Tensor | None:
    if descale is None or not (is_quantised(cache) and _is_by_token(descale)):
        return None
    return (descale if len(index) == 2 else descale[0])[index].double()


def _value_gains(v: Tensor, descale: Tensor | None, index: tuple[Tensor, ...]) -> Tensor | None:
    scales = _token_scales(v, descale, index)
    return None if scales is None else scales.abs().T[:, None, None]


def _gather(tensor: Tensor, index: tuple[Tensor, ...]) -> Tensor:
    if is_quantised(tensor):  # torch cannot index FP8 on every device
        return tensor.view(torch.uint8)[index].view(tensor.dtype).float().double()
    return tensor[index].double()


def _scaled(by_kv_head: Tensor, descale: Tensor | None) -> Tensor:
    if descale is None:
        return by_kv_head
    return by_kv_head * descale.reshape(-1, *[1] * (by_kv_head.dim() - 1))


class _Layout:
    def __init__(
        self, k: Tensor, offsets: Tensor | None, used: Tensor | None, table: Tensor | None
    ) -> None:
        self._page_size = k.shape[1]
        self._table = None if table is None else table.clamp(0, len(k) - 1)  # for hidden keys
        self._starts: list[int] = [] if offsets is None else offsets.tolist()
        self.lengths: list[int] = (
            [end - start for start, end in pairwise(self._starts)]
            if used is None
            else used.tolist()
        )

    def index(self, sequence: int, keys: Tensor) -> tuple[Tensor, ...]:
        if self._starts:
            return (keys + self._starts[sequence],)
        if self._table is None:
            return torch.full_like(keys, sequence), keys
        return self._table[sequence, keys // self._page_size].long(), keys % self._page_size


def _chosen_rows(
    q_starts: list[int], sequences: Iterable[int] | None, rows: Iterable[int] | None
) -> Iterator[tuple[int, list[int]]]:
    wanted = None if rows is None else set(rows)
    for s in range(len(q_starts) - 1) if sequences is None else sorted(set(sequences)):
        its_rows = [r for r in range(q_starts[s], q_starts[s + 1]) if wanted is None or r in wanted]
        if its_rows:
            yield s, its_rows


def _attend(
    q: Tensor,  # [Hk, G, R, D]
    k: Tensor,  # [Hk, N, D]
    v: Tensor,  # [Hk, N, Dv]
    seen: Seen,
    slopes: Tensor | None,
    sinks: Tensor | None,
    rules: _Rules,
    gains: Tensor | None,  # [Hk, 1, 1, N]: what joins each weight before it is rounded
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """out, lse and their tolerances, each by row and then head."""
    kv_heads, group, _, dim = q.shape

    def product(by_row: Tensor, by_kv_head: Tensor) -> Tensor:
        return torch.unflatten(by_row.flatten(1, 2) @ by_kv_head, 1, by_row.shape[1:3])

    def by_head(values: Tensor) -> Tensor:
        return values.reshape(kv_heads, group, 1, 1)

    def of_rows(values: Tensor) -> Tensor:
        return values[None] if len(values) == 1 else torch.unflatten(values, 0, (kv_heads, group))

    scores = product(q * rules.scale, k.mT)
    score_error = product(q.abs() * (2 * abs(rules.scale)), k.abs().mT)
    score_error.add_(scores.abs(), alpha=math.sqrt(dim)).mul_(rules.sum_step)
    if rules.softcap:
        scores = rules.softcap * torch.tanh(scores / rules.softcap)
    if slopes is not None:
        scores -= by_head(slopes) * seen.ahead.abs()
    if seen.bias is not None:
        scores += of_rows(seen.bias)
    hidden = of_rows(seen.hidden)
    scores.masked_fill_(hidden, -math.inf)

    sink = scores.new_full((), -math.inf) if sinks is None else by_head(sinks).clamp(max=_FP32_MAX)
    logits = torch.cat([scores, sink.expand(*scores.shape[:-1], 1)], dim=-1)
    lse = logits.logsumexp(-1, keepdim=True)
    finite_lse = lse.nan_to_num(nan=math.nan, neginf=0.0)
    all_weights = logits.sub_(finite_lse).exp_()
    # Beside a huge bias, even float64 loses the logarithm of the sum.
    all_weights /= all_weights.sum(-1, keepdim=True).clamp(min=1)
    weights = all_weights[..., :-1]

    # Multiplying by a zero weight would let a hidden NaN through.
    poisoned = (~hidden).double() @ (~v.isfinite()).double()[:, None] > 0
    v = v.nan_to_num(0.0, 0.0, 0.0)
    out = product(weights, v).masked_fill_(poisoned, math.nan)

    # Scaling, capping, subtracting the maximum, exp and summing the keys, all in fp32.
    row_error = 4 * _FP32_STEP * (2 + rules.softcap + finite_lse.abs() + math.sqrt(k.shape[1]) / 4)
    score_error.add_(scores.abs(), alpha=4 * _FP32_STEP).add_(row_error)
    weight_error = score_error.mul_(weights).nan_to_num_(0.0, 0.0)
    lse_tolerance = weight_error.sum(-1, keepdim=True) + row_error

    rounding = rules.out_format.eps / 2
    underflow = rules.weight_floor * all_weights.amax(-1, keepdim=True)
    if gains is not None and gains.numel():
        largest = (weights * gains).nan_to_num(0.0).amax(-1, keepdim=True)
        underflow = (rules.weight_floor * largest / gains).nan_to_num(0.0)
    weight_error.add_(weights, alpha=rounding).add_(torch.minimum(weights, underflow))
    spread = torch.minimum(
        product(weight_error, v.abs()), _SPREAD * product(weight_error.square(), v.square()).sqrt()
    )
    # What all of a row's weights have in common does not average out.
    shared = 2 * (rounding + lse_tolerance) * out.abs()
    floor = max(rounding * rules.out_format.tiny, torch.finfo(torch.float32).tiny)

    def by_row(values: Tensor) -> Tensor:
        return values.flatten(0, 1).transpose(0, 1)

    return (
        by_row(out),
        by_row(lse[..., 0]),
        by_row(spread + shared + floor),
        by_row(lse_tolerance[..., 0]),
    )


def _worst(
    name: str, expected: Expected, got: Tensor, wanted: Tensor, tolerance: Tensor, excess: Tensor
) -> Mismatch:
    wrong = excess >= 0
    at = tuple(int(i) for i in torch.unravel_index(excess.argmax().cpu(), excess.shape))
    starts = torch.tensor(expected.q_starts, device=got.device)
    sequences = torch.searchsorted(starts, expected.rows, right=True) - 1
    rows = expected.rows - starts[sequences]

    in_row = wrong.flatten(1).any(1)
    where = [
        f"sequence {s} rows {_spans(rows[in_row & (sequences == s)])}"
        for s in sorted(set(sequences[in_row].tolist()))[:6]
    ]
    for axis, label in list(enumerate(("heads", "dims"), 1))[: wrong.dim() - 1]:
        where.append(f"{label} {_spans(wrong.movedim(axis, 0).flatten(1).any(1).nonzero()[:, 0])}")
    where.append(f"{int((wrong & got.isnan()).sum())} are NaN")
    return Mismatch(
        tensor=name,
        sequence=int(sequences[at[0]]),
        row=int(rows[at[0]]),
        head=at[1],
        dim=at[2] if len(at) > 2 else None,
        got=float(got[at]),
        wanted=float(wanted[at]),
        tolerance=float(tolerance[at]),
        wrong_share=float(wrong.double().mean()),
        extent="; ".join(where),
    )


def _spans(ascending: Tensor, most: int = 6) -> str:
    """Such as ``0-7,16``."""
    runs = [
        [value for _, value in run]
        for _, run in groupby(enumerate(ascending.tolist()), lambda pair: pair[1] - pair[0])
    ]
    spans = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return ",".join(spans[:most] + ["..."] * (len(spans) > most))
