"""Masks other than the causal one (A), against torch's kernels for them."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from kernelcut._bench.workload import Contender
from kernelcut._ops.attention.workloads import dense
from kernelcut._ops.attention.workloads.problem import Problem, make_problem
from kernelcut._ops.attention.workloads.workload import AttentionWorkload

_CHUNK = 1024
_SPAN = 256  # in which tokens see each other; one starts this far into each chunk
_SDPA_BACKENDS = {"cudnn": SDPBackend.CUDNN_ATTENTION, "efficient": SDPBackend.EFFICIENT_ATTENTION}


@dataclass(frozen=True)
class _MaskedProblem(Problem):
    masks: dict[str, Any] = field(default_factory=dict)

    def features(self) -> dict[str, Any]:
        return self.masks


@dataclass(frozen=True, kw_only=True)
class _Masked(AttentionWorkload):
    """Its rate counts the work of the causal row that it varies."""

    masks: Callable[[Problem], dict[str, Any]]
    sees: Callable[[Tensor, Tensor], Tensor] | None = None  # the same, of a query and a key

    def problem(self) -> Problem:
        causal = make_problem(self)
        return _MaskedProblem(**vars(causal), masks=self.masks(causal))

    def peer(self, problem: Problem, name: str) -> Iterable[Contender]:
        if name == "flex":
            return self._flex(problem)
        return [_sdpa(name, problem)]

    def _flex(self, problem: Problem) -> Iterator[Contender]:
        from torch.nn.attention.flex_attention import create_block_mask, flex_attention

        if sees := self.sees:
            length = self.keys[0]
            blocks = create_block_mask(
                lambda b, h, i, j: sees(i, j), None, None, length, length, self.device
            )
            compiled = torch.compile(flex_attention, dynamic=False)
            q, k, v = _by_head(problem)
            call = partial(compiled, q, k, v, block_mask=blocks, enable_gqa=True)
            yield Contender("flex", call, to_our_layout=_by_token)


def _by_head(problem: Problem) -> list[Tensor]:
    return [problem.batched(each).transpose(1, 2) for each in (problem.q, problem.k, problem.v)]


def _by_token(out: Tensor) -> Tensor:
    return out.transpose(1, 2).flatten(0, 1)


def _sdpa(name: str, problem: Problem) -> Contender:
    """It is given a mask that is additive already, and K and V for every head if it needs them."""
    q, k, v = _by_head(problem)
    mask = problem.features()["attn_mask"]
    if mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=q.dtype).masked_fill_(~mask, -torch.inf)[:, None]
    if name == "efficient":
        k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for each in (k, v))
    mask = problem.batched(mask).transpose(1, 2).contiguous()
    call = partial(scaled_dot_product_attention, q, k, v, mask, enable_gqa=name == "cudnn")
    return Contender(name, call, partial(sdpa_kernel, _SDPA_BACKENDS[name]), _by_token)


def _in_one_chunk(query: Tensor, key: Tensor) -> Tensor:
    return (key <= query) & (key // _CHUNK == query // _CHUNK)


def _is_in_a_span(position: Tensor) -> Tensor:
    return position % _CHUNK // _SPAN == 1


def _causal_or_in_one_span(query: Tensor, key: Tensor) -> Tensor:
    return (key <= query) | (_is_in_a_span(query) & (key // _SPAN == query // _SPAN))


def _span_ranges(problem: Problem) -> dict[str, Any]:
    positions = torch.arange(len(problem.q), device=problem.q.device) % problem.shape.keys[0]
    start = positions // _SPAN * _SPAN
    bounds = 0 * positions, positions + 1, start, start + _SPAN * _is_in_a_span(positions)
    return {"key_ranges": torch.stack(bounds, dim=-1).view(-1, 2, 2).int()}


def _tree(problem: Problem) -> dict[str, Any]:
    """Each draft sees its ancestors in a binary tree."""
    drafts = problem.shape.queries[0]
    mask = torch.eye(drafts, dtype=torch.bool)
    for draft in range(1, drafts):
        mask[draft] |= mask[(draft - 1) // 2]
    return {
        "causal": True,
        "attn_mask": mask.repeat(len(problem.shape.keys), 1).to(problem.q.device),
    }


def _random(problem: Problem, *sizes: int) -> Tensor:
    generator = torch.Generator(problem.q.device).manual_seed(1)
    return problem.q.new_empty((len(problem.q), *sizes, problem.shape.keys[0])).normal_(
        generator=generator
    )


def _like(base: str, name: str, difference: str, **fields: Any) -> _Masked:
    (row,) = (each for each in dense.WORKLOADS if each.name == base)
    fields |= {"name": name, "title": f"{row.title}, {difference}"}
    return _Masked(**vars(row) | fields)


WORKLOADS = (
    _like(
        "P1",
        "A1",
        "chunks of 1024",
        masks=lambda _: {"causal": True, "attention_chunk": _CHUNK},
        sees=_in_one_chunk,
        peers=("flex",),
    ),
    _like(
        "P1",
        "A2",
        "four bidirectional spans of 256",
        masks=_span_ranges,
        sees=_causal_or_in_one_span,
        peers=("flex",),
    ),
    _like("E2", "A3", "a tree of drafts", masks=_tree, peers=()),
    _like(
        "P1",
        "A4",
        "a random boolean mask in place of the causal one",
        masks=lambda problem: {"attn_mask": _random(problem) > 0},
        peers=tuple(_SDPA_BACKENDS),
    ),
    _like(
        "P1",
        "A5",
        "a bias for each head in place of the causal mask",
        masks=lambda problem: {"attn_mask": _random(problem, problem.shape.heads)},
        peers=tuple(_SDPA_BACKENDS),
    ),
)
