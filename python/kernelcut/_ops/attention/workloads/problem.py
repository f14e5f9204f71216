"""A workload's tensors."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from kernelcut._ops.attention.workloads.shape import Shape
from kernelcut._runtime.dtypes import TORCH_DTYPES


@dataclass(frozen=True)
class Problem:
    shape: Shape
    q: Tensor
    k: Tensor
    v: Tensor
    kv_storage: Tensor  # K and then V, flat
    q_starts: list[int]
    k_starts: list[int]
    pages: list[Tensor]  # of each sequence; empty for contiguous KV

    def int32(self, values: list[int] | tuple[int, ...]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.q.device)

    def descales(self) -> dict[str, Tensor]:
        """Ones for the FP8 operands: some peers apply any other value in a further kernel."""
        operands = {"q_descale": self.q, "k_descale": self.k, "v_descale": self.v}
        ones = torch.ones(len(self.shape.keys), self.shape.kv_heads, device=self.q.device)
        return {name: ones for name, operand in operands.items() if operand.element_size() == 1}

    def features(self) -> dict[str, Any]:
        """The mask and what changes the scores, by the names of vLLM's call."""
        shape, given = self.shape, dict[str, Any](causal=True)
        if shape.window:
            given["window_size"] = (shape.window - 1, 0)
        if shape.softcap:
            given["softcap"] = shape.softcap
        if shape.sinks:
            given["s_aux"] = torch.linspace(-2, 4, shape.heads, device=self.q.device).bfloat16()
        return given

    def keywords(self) -> dict[str, Any]:
        """The rest of the call, for kernelcut and for the reference."""
        layout = {"cu_seqlens_k": self.int32(self.k_starts)}
        if self.pages:
            table = pad_sequence(self.pages, batch_first=True)
            layout = {"seqused_k": self.int32(self.shape.keys), "block_table": table}
        return {
            "cu_seqlens_q": self.int32(self.q_starts),
            "max_seqlen_q": max(self.shape.queries),
            "max_seqlen_k": max(self.shape.keys),
            **self.features(),
            **layout,
            **self.descales(),
            **({"num_splits": self.shape.num_splits} if self.shape.num_splits else {}),
        }

    def sequence_kv(self, sequence: int) -> tuple[Tensor, Tensor]:
        """One sequence's K and V, as [keys, heads, dim]."""
        if not self.pages:
            span = slice(*self.k_starts[sequence : sequence + 2])
            return self.k[span], self.v[span]
        pages, length = self.pages[sequence], self.shape.keys[sequence]
        k, v = (x.view(torch.uint8)[pages].view(x.dtype).flatten(0, 1) for x in (self.k, self.v))
        return k[:length], v[:length]

    def batched(self, tokens: Tensor) -> Tensor:
        """A view of packed tokens as [batch, length, heads, dim], for equal lengths."""
        return torch.unflatten(tokens, 0, (len(self.shape.keys), -1))


def make_problem(shape: Shape) -> Problem:
    generator = torch.Generator(shape.device).manual_seed(0)

    def normal(dtype: str, *sizes: int) -> Tensor:
        values = torch.randn(sizes, generator=generator, device=shape.device, dtype=torch.bfloat16)
        return values.to(TORCH_DTYPES[dtype])

    slots: tuple[int, ...] = (sum(shape.keys),)
    pages: list[Tensor] = []
    if shape.page:
        counts = [-(-length // shape.page) for length in shape.keys]
        slots = (sum(counts), shape.page)
        shuffled = torch.randperm(sum(counts), generator=generator, device=shape.device).int()
        pages = list(torch.split(shuffled, counts))

    kv_sizes = [torch.Size((*slots, shape.kv_heads, dim)) for dim in shape.head_dim]
    kv_storage = normal(shape.kv, sum(size.numel() for size in kv_sizes))
    return Problem(
        shape,
        q=normal(shape.q, sum(shape.queries), shape.heads, shape.head_dim[0]),
        k=kv_storage[: kv_sizes[0].numel()].view(kv_sizes[0]),
        v=kv_storage[kv_sizes[0].numel() :].view(kv_sizes[1]),
        kv_storage=kv_storage,
        q_starts=[0, *accumulate(shape.queries)],
        k_starts=[0, *accumulate(shape.keys)],
        pages=pages,
    )
