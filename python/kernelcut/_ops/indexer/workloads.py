"""The indexer's logits, top-k, and the two in one call."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

import kernelcut
from kernelcut._bench import ceilings
from kernelcut._bench.report import Ceiling
from kernelcut._bench.workload import Bound, Contender, NotBuilt, Trial, Workload
from kernelcut._ops.indexer import peers
from kernelcut._ops.indexer.calls import E4M3, Contiguous, Draws, Inputs

_HEAD_DIM, _TOP_K = 128, 2048
_CHECKED_ROWS = slice(None, None, 129)  # of a prefill


@dataclass(frozen=True, kw_only=True)
class _IndexerWorkload(Workload):
    rows: int
    keys: int = 32768

    def not_built(self) -> NotBuilt | None:
        answer = kernelcut.supports(op="indexer", head_dim=_HEAD_DIM, device=self.device)
        return None if answer else NotBuilt(answer.reason, answer.select)


@dataclass(frozen=True, kw_only=True)
class Scoring(_IndexerWorkload):
    """A prefill of one sequence's last rows if bound by compute, else a paged decode of each."""

    heads: int = 64
    next_n: int = 1  # queries of each paged sequence
    peers: tuple[str, ...] = ("deepgemm",)
    selects: bool = False  # goes on to the top k

    @property
    def work(self) -> int:
        if self.bound == "memory":
            return self.rows * self.keys * (_HEAD_DIM + 4)
        positions = sum(range(self.keys - self.rows + 1, self.keys + 1))
        return 2 * positions * self.heads * _HEAD_DIM

    def prepare(self) -> Trial:
        draws = Draws(self.heads, _HEAD_DIM, self.device)
        inputs: Inputs
        checked: Inputs
        ceiling: dict[Ceiling, Callable[[], Iterable[Contender]]]
        if self.bound == "memory":
            inputs = paged = draws.paged([self.keys] * self.rows, self.next_n)
            checked, rows = inputs, slice(None)
            ceiling = {"read": partial(ceilings.read, paged.kv_cache, self.work)}
        else:
            ends = range(self.keys - self.rows + 1, self.keys + 1)
            inputs = prefill = draws.contiguous(self.keys, [0] * self.rows, ends)
            checked, rows = _some_rows(prefill), _CHECKED_ROWS
            ceiling = {"gemm": partial(ceilings.gemm, self.work, E4M3)}

        if not self.selects:
            return Trial(
                Contender("kernelcut", partial(inputs.logits, clean=False)),
                lambda name: [Contender(name, peers.deep_gemm_logits(inputs))],
                ceiling,
                our_fault=lambda out: _first(checked.wrong_with_logits(out[rows], clean=False)),
                peer_fault=lambda out: _first(checked.wrong_with_logits(out[rows], clean=False)),
            )

        def peer(name: str) -> Iterable[Contender]:
            if name == "topk":
                return [_torch_top_k("cleaned logits, then torch.topk", inputs.logits)]
            logits, ends = peers.deep_gemm_logits(inputs), peers.row_ends(inputs)
            return peers.vllm_top_k(logits, ends, _TOP_K, "deepgemm, then ")

        return Trial(
            Contender("kernelcut", partial(inputs.indexer_topk, _TOP_K)),
            peer,
            ceiling,
            our_fault=lambda out: _first(checked.wrong_with_indices(out[rows])),
            peer_fault=lambda out: _first(checked.wrong_with_indices(out[rows])),
        )


@dataclass(frozen=True, kw_only=True)
class TopK(_IndexerWorkload):
    bound: Bound = "memory"
    peers: tuple[str, ...] = ("topk", "vllm")

    @property
    def work(self) -> int:
        return self.rows * self.keys * 4

    def prepare(self) -> Trial:
        generator = torch.Generator(self.device).manual_seed(0)  # near ties cost a further pass
        logits = torch.randn(self.rows, self.keys, generator=generator, device=self.device)
        lengths = logits.new_full((self.rows,), self.keys, dtype=torch.int32)
        indices = lengths.new_empty((self.rows, _TOP_K))

        def ours() -> Tensor:
            kernelcut.top_k_per_row_decode(
                logits, 1, lengths, indices, self.rows, self.keys, 1, _TOP_K
            )
            return indices

        def fault(out: Tensor) -> str | None:
            chosen = logits.gather(1, out.clamp(0, self.keys - 1).long())
            best = logits.topk(_TOP_K).values
            return None if chosen.sort(descending=True).values.equal(best) else "not the top k"

        def peer(name: str) -> Iterable[Contender]:
            if name == "topk":
                return [_torch_top_k("torch.topk", lambda: logits)]
            return peers.vllm_top_k(lambda: logits, lengths, _TOP_K)

        return Trial(Contender("kernelcut", ours), peer, {}, fault, fault)


def _torch_top_k(name: str, logits: Callable[[], Tensor]) -> Contender:
    """Unsorted, which is its faster form."""
    return Contender(
        name,
        lambda: logits().topk(_TOP_K, sorted=False).indices,
        to_our_layout=peers.ascending,
    )


def _some_rows(inputs: Contiguous) -> Contiguous:
    by_row = ("q", "weights", "starts", "ends")
    return replace(inputs, **{name: getattr(inputs, name)[_CHECKED_ROWS] for name in by_row})


def _first(problems: list[str]) -> str | None:
    return next(iter(problems), None)


_BOTH_STEPS = ("topk", "deepgemm")
_prefill = partial(Scoring, bound="compute", rows=4096)
_decode = partial(Scoring, bound="memory", rows=64)
_long_decode = partial(Scoring, bound="memory", rows=4, keys=131072)

WORKLOADS = (
    _prefill(name="I1", title="indexer logits 4096 x 32768, 64 heads"),
    _decode(name="I2", title="paged indexer logits 64 x 32768, 64 heads"),
    _prefill(name="I3", title="indexer_topk of I1", selects=True, peers=_BOTH_STEPS),
    _decode(name="I4", title="indexer_topk of I2", selects=True, peers=_BOTH_STEPS),
    _prefill(name="I5", title="I1 with 32 heads", heads=32),
    _long_decode(name="I6", title="paged indexer_topk 4 x 131072", selects=True, peers=_BOTH_STEPS),
    _decode(name="I7", title="I2 with 2 queries a sequence", next_n=2),
    TopK(name="T1", title="top 2048 of 64 x 32768 fp32", rows=64),
    TopK(name="T2", title="top 2048 of 4 x 131072 fp32", rows=4, keys=131072),
    TopK(name="T3", title="top 2048 of 1 x 32768 fp32", rows=1),
    TopK(name="T4", title="top 2048 of 4096 x 32768 fp32", rows=4096),
)
