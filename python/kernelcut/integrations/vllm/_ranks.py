"""Decode context parallelism, in which the ranks hold a sequence's keys in turn."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.distributed.parallel_state import get_dcp_group

from kernelcut.integrations.vllm import _key_ranges as key_ranges, _survey as survey


def count_for(impl: Any) -> int:
    """The ranks that a layer which is being built will have."""
    surveyed = survey.current.get()
    return int(max(impl.dcp_world_size, surveyed.ranks if surveyed else 1))


def features(ranks: int) -> dict[str, Any]:
    """What they add to ``ask``. vLLM may still raise the interleave, which takes ranges."""
    used = dict.fromkeys(("cp_tot_seqused_k", "key_ranges", "return_softmax_lse"), True)
    return {"cp_world_size": ranks, **used} if ranks > 1 else {}


class Share(NamedTuple):
    """This rank's keys: one run of ``interleave`` in every ``ranks`` runs."""

    ranks: int
    rank: int
    interleave: int

    @staticmethod
    def of(kv_cache_spec: Any, vllm_config: Any) -> Share | None:
        """For a builder. A KV connector sets the interleave only after the layers are built."""
        parallel = vllm_config.parallel_config
        if parallel.decode_context_parallel_size == 1 or not kv_cache_spec.dcp_sharded:
            return None
        group = get_dcp_group()
        return Share(group.world_size, group.rank_in_group, parallel.cp_kv_cache_interleave_size)

    def keys_before(self, positions: Tensor) -> Tensor:
        turn = self.ranks * self.interleave
        in_last_turn = (positions % turn - self.rank * self.interleave).clamp_(0, self.interleave)
        return positions // turn * self.interleave + in_last_turn

    def own(self, positions: Tensor) -> Tensor:
        """Where this rank keeps each key. Another rank's key gives -1, and so does -1."""
        is_here = (positions >= 0) & (positions // self.interleave % self.ranks == self.rank)
        return torch.where(is_here, self.keys_before(positions), -1)


class LocalKeys(NamedTuple):
    """What a step's queries see of this rank's keys."""

    share: Share
    lengths: Tensor
    whole_lengths: Tensor
    ranges: dict[int | None, Tensor]  # by window, where the kernels cannot work them out

    def arguments(self, masks: dict[str, Any], window: int | None) -> dict[str, Any]:
        """Those of the attention call, for ``masks`` that count a whole sequence's keys."""
        if self.share.interleave == 1:
            return masks | {
                "seqused_k": self.lengths,
                "cp_world_size": self.share.ranks,
                "cp_rank": self.share.rank,
                "cp_tot_seqused_k": self.whole_lengths,
            }
        given = masks.get("key_ranges")
        ranges = self.ranges.get(window) if given is None else self.share.keys_before(given)
        return {"seqused_k": self.lengths, "key_ranges": ranges, "window_size": None}


class LocalKeysBuilder:
    """The kernels know an interleave of 1. Under another, each query gets its range of keys."""

    def __init__(
        self, share: Share, windows: Iterable[int | None], vllm_config: Any, device: torch.device
    ) -> None:
        self._share = share
        shape = (vllm_config.scheduler_config.max_num_batched_tokens, 1, 2)
        # A replayed graph reads the address that it was captured with.
        self._ranges = {
            window: torch.zeros(shape, dtype=torch.int32, device=device)
            for window in (windows if share.interleave > 1 else ())
        }

    def build(
        self, queries: key_ranges.Queries, longest: int, causal: bool | Tensor, lengths: Tensor
    ) -> LocalKeys:
        ranges = {}
        for window, kept in self._ranges.items():
            if window is not None or longest > 1:  # else a query sees every key
                seen = key_ranges.in_window(queries, causal, window)
                ranges[window] = kept[: len(seen)].copy_(self._share.keys_before(seen))
        return LocalKeys(self._share, lengths, queries.seq_lens, ranges)
