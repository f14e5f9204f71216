"""One layer's whole decode step of a model with an indexer, over FP8 caches."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import TypeVar

import torch
from torch import Tensor

import kernelcut
from kernelcut._bench import vllm_libraries
from kernelcut._bench.workload import Bound, Contender, NotBuilt, Trial, Workload
from kernelcut._ops.attention import reference
from kernelcut._ops.attention.workloads import accuracy
from kernelcut._ops.indexer import peers
from kernelcut._ops.indexer.calls import Draws
from kernelcut._ops.scaled_cache import reference as cache_reference
from kernelcut._ops.sparse.workloads import flashmla_peer
from kernelcut.codegen.families.dims import LATENT_DIMS, ROPE_DIMS
from kernelcut.codegen.families.rows import SCALED_ROWS

_PAGE, _INDEX_DIM, _ROW_DIMS = 64, 128, LATENT_DIMS + ROPE_DIMS
_Result = TypeVar("_Result")


class Step:
    """Each sequence has one new token, its last, which is in neither cache yet."""

    def __init__(
        self, lengths: list[int], heads: int, index_heads: int, top_k: int, device: str
    ) -> None:
        generator = torch.Generator(device).manual_seed(0)
        normal = partial(torch.randn, generator=generator, device=device, dtype=torch.bfloat16)
        self.top_k, batch = top_k, len(lengths)
        self.scoring = Draws(index_heads, _INDEX_DIM, device).paged(lengths, page=_PAGE)
        self.q = normal(batch, heads, _ROW_DIMS)
        self.rows, self.index_keys = normal(batch, _ROW_DIMS), normal(batch, _INDEX_DIM)
        self.cu_seqlens_q = torch.arange(batch + 1, dtype=torch.int32, device=device)
        self.slots = self.slots_of(self.scoring.lengths[:, None] - 1)[:, 0].long()
        self.indices = self.cu_seqlens_q.new_empty(0)  # of the latest call

        pages = len(self.scoring.kv_cache)
        self.cache = self.q.new_empty((pages, _PAGE, SCALED_ROWS.slot_bytes), dtype=torch.uint8)
        every_slot = torch.arange(pages * _PAGE, device=device)
        past = normal(len(every_slot), _ROW_DIMS).tensor_split([LATENT_DIMS], dim=1)
        kernelcut.concat_and_cache_mla(past[0], past[1], self.cache, every_slot, "fp8_ds_mla")

    def slots_of(self, positions: Tensor) -> Tensor:
        pages = self.scoring.block_table.gather(1, positions.long() // _PAGE)
        return pages * _PAGE + positions % _PAGE

    def write(
        self, rows: Callable[..., None], index_keys: Callable[..., None], *rest: object
    ) -> None:
        latent, rope = self.rows[:, :LATENT_DIMS], self.rows[:, LATENT_DIMS:]
        rows(latent, rope, self.cache, self.slots, "fp8_ds_mla", *rest)
        index_keys(self.index_keys, self.scoring.kv_cache[:, :, 0], self.slots, _INDEX_DIM, "ue8m0")

    def __call__(self) -> Tensor:
        self.write(kernelcut.concat_and_cache_mla, kernelcut.indexer_k_quant_and_cache)
        self.indices = self.scoring.indexer_topk(self.top_k)
        out: Tensor = self._attend(kernelcut.sparse_attention)
        return out

    def expected(self) -> reference.Expected:
        """In float64, over the keys that the latest call chose."""
        return self._attend(reference.sparse_attention)

    def faults(self, out: Tensor) -> list[str]:
        """What is wrong with each stage of the latest call, which gave ``out``."""
        pages = self.slots // _PAGE
        own_slots = torch.arange(len(pages), device=pages.device) * _PAGE + self.slots % _PAGE
        caches = self.cache[pages], self.scoring.kv_cache[pages]
        rows, keys = (cache.clone() for cache in caches)
        cache_reference.insert_rows(self.rows, rows, own_slots)
        cache_reference.insert_index_keys(self.index_keys, keys, own_slots, _INDEX_DIM, True)
        is_written = rows.equal(caches[0]) and keys.equal(caches[1])
        faults = [] if is_written else ["a new token is not in its cache"]
        scoring = replace(self.scoring, width=int(self.scoring.lengths.max()))
        faults += scoring.wrong_with_indices(self.indices)
        return faults + [str(each) for each in reference.compare(self.expected(), out)]

    def _attend(self, function: Callable[..., _Result]) -> _Result:
        pages, scoring = self.cache[:, :, None], self.scoring
        layout = {"seqused_k": scoring.lengths, "block_table": scoring.block_table}
        return function(
            self.q, pages, pages, self.indices, cu_seqlens_q=self.cu_seqlens_q, **layout
        )


def _on_peers(step: Step) -> Iterator[Contender]:
    """They are spared their planning, and the kernel that turns positions into slots."""
    writes = vllm_libraries.load("_C_stable_libtorch")._C_cache_ops
    scale = step.scoring.weights.new_ones(1)
    logits = peers.deep_gemm_logits(step.scoring)
    q, plan = flashmla_peer.padded_heads(step.q), vllm_libraries.flashmla().get_mla_metadata()[0]
    slots = step.slots_of(step.indices)
    attend = flashmla_peer.sparse_decode(q[:, None], step.cache[:, :, None], slots[:, None], plan)

    def run(select: Callable[[Tensor], Tensor]) -> Tensor:
        step.write(writes.concat_and_cache_mla, writes.indexer_k_quant_and_cache, scale)
        select(logits())
        return attend()[0]

    for name, select in peers.vllm_selections(step.scoring.lengths, step.top_k):
        yield Contender(
            f"deepgemm, {name}, flashmla",
            partial(run, select),
            to_our_layout=lambda out: out[:, 0, : step.q.shape[1]],
        )


@dataclass(frozen=True, kw_only=True)
class StepWorkload(Workload):
    """With GLM-5's heads."""

    sequences: int
    keys: int
    heads: int = 64
    index_heads: int = 32
    top_k: int = 2048
    bound: Bound = "memory"
    peers: tuple[str, ...] = ("vllm",)

    @property
    def work(self) -> int:
        return self.sequences * (self.keys * (_INDEX_DIM + 4) + self.top_k * SCALED_ROWS.slot_bytes)

    def not_built(self) -> NotBuilt | None:
        answers = (
            kernelcut.supports(op="indexer", head_dim=_INDEX_DIM, device=self.device),
            kernelcut.supports(op="sparse", kv="e4m3", device=self.device),
        )
        return next((NotBuilt(each.reason, each.select) for each in answers if not each), None)

    def prepare(self) -> Trial:
        sizes = [self.keys] * self.sequences, self.heads, self.index_heads, self.top_k
        step = Step(*sizes, self.device)

        @cache
        def theirs() -> Step:
            """The peers write to caches of their own, so that it is ours that are checked."""
            twin = Step(*sizes, self.device)
            twin()
            return twin

        return Trial(
            Contender("kernelcut", step),
            lambda _: _on_peers(theirs()),
            {},
            our_fault=lambda out: next(iter(step.faults(out)), None),
            peer_fault=lambda out: accuracy.peer_fault(theirs().expected(), out),
        )
