"""A decode step of ``compat.flash_attn_with_kvcache``: append, rotary embedding and attention."""

import importlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor

import kernelcut
from kernelcut._bench.workload import Bound, Contender, NotBuilt, Trial, Workload, like
from kernelcut._ops.append import reference as append_reference
from kernelcut._ops.attention import reference
from kernelcut._ops.attention.workloads import accuracy
from kernelcut._ops.registration import Arguments, with_defaults
from kernelcut.codegen.families.cache.append import APPEND


@dataclass(frozen=True, kw_only=True)
class AppendAndAttend(Workload):
    sequences: int = 8
    keys: int = 1024  # with the new one
    heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128
    bound: Bound = "memory"
    peers: tuple[str, ...] = ("fa3",)  # vLLM builds its FA3 without appending

    @property
    def work(self) -> int:
        return 2 * self.sequences * self.keys * self.kv_heads * self.head_dim * 2

    def not_built(self) -> NotBuilt | None:
        answer = kernelcut.supports(
            op="decode", q="bf16", head_dim=self.head_dim, device=self.device
        )
        return None if answer else NotBuilt(answer.reason, answer.select)

    def arguments(self) -> Arguments:
        """The lengths never advance, so every call writes the same slots."""
        generator = torch.Generator(self.device).manual_seed(0)

        def normal(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator, device=self.device).bfloat16()

        def rows(tokens: int, heads: int) -> Tensor:
            return normal(self.sequences, tokens, heads, self.head_dim)

        angles = 3 * normal(self.keys, self.head_dim // 2)
        return {
            "q": rows(1, self.heads),
            "k_cache": rows(self.keys, self.kv_heads),
            "v_cache": rows(self.keys, self.kv_heads),
            "k": rows(1, self.kv_heads),
            "v": rows(1, self.kv_heads),
            "rotary_cos": angles.cos(),
            "rotary_sin": angles.sin(),
            "cache_seqlens": angles.new_full((self.sequences,), self.keys - 1, dtype=torch.int32),
            "rotary_interleaved": True,
        }

    def expected(self) -> reference.Expected:
        call = self.arguments()
        queries = torch.empty_like(call["q"][:, 0])
        append_reference.append(with_defaults(APPEND, call | {"turned_q": queries}))
        offsets = torch.arange(self.sequences + 1, dtype=torch.int32, device=self.device)
        return reference.attention(
            queries,
            call["k_cache"],
            call["v_cache"],
            cu_seqlens_q=offsets,
            seqused_k=call["cache_seqlens"] + 1,
        )

    def peer(self, name: str) -> Iterator[Contender]:
        library = importlib.import_module("fa3_fwd_interface")
        yield Contender(name, partial(library.flash_attn_with_kvcache, **self.arguments()))

    def prepare(self) -> Trial:
        expected = cache(self.expected)
        ours = partial(kernelcut.compat.flash_attn_with_kvcache, **self.arguments())
        return Trial(
            Contender("kernelcut", ours),
            self.peer,
            {},
            our_fault=lambda out: accuracy.our_fault(expected(), out[:, 0]),
            peer_fault=lambda out: accuracy.peer_fault(expected(), out[:, 0]),
        )


_E7 = AppendAndAttend(name="E7", title="append, rotary and decode 8 x 1024")
WORKLOADS = (_E7, like(_E7, "H4", "host time of an eager call", bound="host"))
