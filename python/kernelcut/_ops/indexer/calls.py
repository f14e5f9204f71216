"""Random inputs of the indexer, the public calls on them, and what those should give."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

import kernelcut
from kernelcut._ops.indexer import reference
from kernelcut._ops.indexer.reference import Scores
from kernelcut._verify.witness import watched

E4M3 = torch.float8_e4m3fn
_NAN_BYTE = 0xFF  # as a key, and four times as a scale

# Of the sum of the magnitudes of a logit's terms. Hopper's FP8 tensor cores add in 14 bits.
_TOLERANCE = {"cpu": 2.0**-19, "cuda": 2.0**-11}


class Draws:
    """``exact`` draws are small integers, whose logits no implementation rounds, and often tie."""

    def __init__(self, heads: int, dim: int, device: str, seed: int = 0, exact: bool = False):
        self.heads, self.dim, self.device, self.exact = heads, dim, device, exact
        self._source: dict[str, Any] = {
            "device": device,
            "generator": torch.Generator(device).manual_seed(seed),
        }

    def contiguous(self, keys: int, starts: Sequence[int], ends: Sequence[int]) -> Contiguous:
        q, weights = self._queries(len(starts))
        k, scale = self._keys(keys)
        return Contiguous(q, weights, self.exact, k, scale, self._ints(starts), self._ints(ends))

    def paged(
        self, lengths: Sequence[Any], next_n: int = 1, page: int = 64, padding: int = 0
    ) -> Paged:
        """Pages are shuffled and ``padding`` bytes apart. Whatever is unused is NaN, or -1."""
        batch, slot_bytes = len(lengths), self.dim + 4
        longest = [max(0, *own) if isinstance(own, Sequence) else max(0, own) for own in lengths]
        counts = [-(-length // page) for length in longest]
        storage = torch.empty(
            sum(counts) + 1, page * slot_bytes + padding, dtype=torch.uint8, device=self.device
        ).fill_(_NAN_BYTE)
        cache = storage[:, : page * slot_bytes].view(-1, page, 1, slot_bytes)
        table = self._ints([-1]).repeat(batch, max(counts, default=0) + 1)
        order = torch.randperm(len(storage), **self._source)
        for row, first, length, count in zip(
            table, itertools.accumulate([0, *counts]), longest, counts, strict=False
        ):
            row[:count] = pages = order[first : first + count]
            for part, values in zip(reference.split_pages(cache), self._keys(length), strict=True):
                filled, data = part[pages], values.flatten().view(torch.uint8)
                filled.view(-1)[: len(data)] = data
                part[pages] = filled
        q, weights = self._queries(batch * next_n)
        q = q.view(batch, next_n, self.heads, self.dim)
        width = max(longest, default=0)
        return Paged(q, weights, self.exact, cache, self._ints(lengths), table, width)

    def _queries(self, rows: int) -> tuple[Tensor, Tensor]:
        return self._numbers(rows, self.heads, self.dim).to(E4M3), self._numbers(rows, self.heads)

    def _keys(self, count: int) -> tuple[Tensor, Tensor]:
        return self._numbers(count, self.dim).to(E4M3), self._numbers(count).abs() + 0.5

    def _numbers(self, *shape: int) -> Tensor:
        if self.exact:
            return torch.randint(-2, 3, shape, dtype=torch.float32, **self._source)
        return torch.randn(shape, **self._source)

    def _ints(self, values: Sequence[Any]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)


@dataclass(frozen=True)
class Inputs(ABC):
    q: Tensor
    weights: Tensor
    exact: bool

    @abstractmethod
    def logits(self, clean: bool = True) -> Tensor: ...

    @abstractmethod
    def top_k_of(self, logits: Tensor, k: int) -> Tensor: ...

    @abstractmethod
    def indexer_topk(self, k: int) -> Tensor: ...

    @abstractmethod
    def expected(self) -> Scores: ...

    @abstractmethod
    def _magnitudes(self) -> Inputs:
        """The same without signs."""

    def wrong_with_logits(self, logits: Tensor, clean: bool = True) -> list[str]:
        expected = self.expected()
        if logits.shape != expected.logits.shape or logits.dtype != torch.float32:
            return [f"the logits are {logits.dtype} of shape {list(logits.shape)}"]
        valid = expected.valid()
        close = (logits - expected.logits).abs() <= self._allowed_error()
        wrong = torch.where(valid, ~close, (logits != -torch.inf) & clean)
        return _first_wrong("logits", wrong, logits, expected.cleaned())

    def wrong_with_indices(self, indices: Tensor) -> list[str]:
        """Where logits are rounded, a key may stand in for one that is barely better."""
        expected, k = self.expected(), indices.shape[1]
        best = expected.top_k(k)
        if self.exact:
            return wrong_with_top_k(indices, best)
        scores = expected.from_start(max(k, expected.logits.shape[1]))
        previous = torch.nn.functional.pad(indices, (1, -1), value=-1)
        in_order = (previous < indices) & (indices < scores.ends[:, None])
        slack = 2 * self._allowed_error().where(expected.valid(), 0).amax(1, keepdim=True)
        least = scores.cleaned().topk(k).values[:, -1:] - slack
        good = scores.logits.gather(1, indices.where(in_order, 0).long()) >= least
        wrong = torch.where(best < 0, indices != -1, ~(in_order & good))
        return _first_wrong("indices", wrong, indices, best)

    def _allowed_error(self) -> Tensor:
        if self.exact:
            return self.weights.new_zeros(())
        return _TOLERANCE[self.q.device.type] * self._magnitudes().expected().logits


@dataclass(frozen=True)
class Contiguous(Inputs):
    k: Tensor
    scale: Tensor
    starts: Tensor
    ends: Tensor

    @property
    def arguments(self) -> tuple[Tensor, tuple[Tensor, Tensor], Tensor, Tensor, Tensor]:
        return self.q, (self.k, self.scale), self.weights, self.starts, self.ends

    def logits(self, clean: bool = True) -> Tensor:
        return watched(kernelcut.fp8_mqa_logits, *self.arguments, clean)

    def top_k_of(self, logits: Tensor, k: int) -> Tensor:
        return top_k_in_ranges(logits, self.starts, self.ends, k)

    def indexer_topk(self, k: int) -> Tensor:
        return watched(kernelcut.indexer_topk, *self.arguments, k)

    def expected(self) -> Scores:
        q, (k, scale), *rest = self.arguments
        return reference.contiguous_scores(q, k, scale, *rest)

    def _magnitudes(self) -> Contiguous:
        return replace(self, q=_unsigned(self.q), k=_unsigned(self.k), weights=self.weights.abs())


@dataclass(frozen=True)
class Paged(Inputs):
    kv_cache: Tensor
    lengths: Tensor
    block_table: Tensor
    width: int

    @property
    def arguments(self) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        return self.q, self.kv_cache, self.weights, self.lengths, self.block_table

    def logits(self, clean: bool = True) -> Tensor:
        return watched(kernelcut.fp8_paged_mqa_logits, *self.arguments, None, self.width, clean)

    def top_k_of(self, logits: Tensor, k: int) -> Tensor:
        indices = _unwritten_indices(logits, k)
        sizes = (len(logits), logits.stride(0), logits.stride(1), k)
        watched(
            kernelcut.top_k_per_row_decode, logits, self.q.shape[1], self.lengths, indices, *sizes
        )
        return indices

    def indexer_topk(self, k: int) -> Tensor:
        q, cache, weights, lengths, table = self.arguments
        return watched(
            kernelcut.indexer_topk,
            q,
            cache,
            weights,
            topk=k,
            context_lens=lengths,
            block_table=table,
        )

    def expected(self) -> Scores:
        return reference.paged_scores(*self.arguments, self.width)

    def _magnitudes(self) -> Paged:
        cache = self.kv_cache.clone(memory_format=torch.contiguous_format)
        reference.split_pages(cache)[0].bitwise_and_(0x7F)
        return replace(self, q=_unsigned(self.q), kv_cache=cache, weights=self.weights.abs())


def top_k_in_ranges(logits: Tensor, starts: Tensor, ends: Tensor, k: int) -> Tensor:
    indices = _unwritten_indices(logits, k)
    sizes = (len(logits), logits.stride(0), logits.stride(1), k)
    watched(kernelcut.top_k_per_row_prefill, logits, starts, ends, indices, *sizes)
    return indices


def wrong_with_top_k(indices: Tensor, expected: Tensor) -> list[str]:
    return _first_wrong("indices", indices != expected, indices, expected)


def _unwritten_indices(logits: Tensor, k: int) -> Tensor:
    return logits.new_full((len(logits), k), -2, dtype=torch.int32)


def _unsigned(values: Tensor) -> Tensor:
    return (values.view(torch.uint8) & 0x7F).view(E4M3)


def _first_wrong(name: str, wrong: Tensor, got: Tensor, expected: Tensor) -> list[str]:
    if not wrong.any():
        return []
    at = tuple(wrong.nonzero()[0].tolist())
    first = f"at {list(at)} is {got[at].item():.9g}, not {expected[at].item():.9g}"
    return [f"{int(wrong.sum())} of {wrong.numel()} {name} are wrong; the first, {first}"]
