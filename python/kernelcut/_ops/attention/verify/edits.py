"""Changes to a call, for the forms of its arguments that a scenario does not make."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Generator, Tensor

from kernelcut._ops.attention.verify.calls import SENTINEL, Call
from kernelcut._ops.attention.verify.trials import Edit
from kernelcut._ops.cache import nvfp4
from kernelcut._verify.layouts import NAN_BYTE

DESCALES = ("q_descale", "k_descale", "v_descale")

# From a [batch, heads] table to the other shapes and dtypes in which it may come.
TABLE_FORMS: dict[str, Callable[[Tensor], Tensor]] = {
    "a scalar": lambda table: table[1, 0],
    "[1] in bf16": lambda table: table[1, :1].bfloat16(),
    "[heads]": lambda table: table[1],
    "[batch, 1] in fp16": lambda table: table[:, :1].half(),
    "an expanded scalar": lambda table: table[1, 0].expand(table.shape),
    "[1, heads]": lambda table: table[1:2],
    "transposed": lambda table: table.T.contiguous().T,
}


def lengths_of(call: Call) -> list[tuple[int, int]]:
    def steps(name: str) -> list[int]:
        return [end - start for start, end in pairwise(call[name].tolist())]

    keys = call["seqused_k"].tolist() if "seqused_k" in call else steps("cu_seqlens_k")
    return list(zip(steps("cu_seqlens_q"), keys, strict=True))


def poison_keys(call: Call, sequence: int, keys: Tensor) -> None:
    """Fills keys with NaN, and their values and their own scales too."""
    at: tuple[Tensor | int, ...]
    if "cu_seqlens_k" in call:
        at = (call["cu_seqlens_k"][sequence] + keys,)
    elif "block_table" in call:
        page_size = call["k"].size(1)
        at = call["block_table"][sequence, keys // page_size].long(), keys % page_size
    else:
        at = sequence, keys
    for name in ("k", "v"):
        cache, descale = call[name], call.get(f"{name}_descale")
        for part in nvfp4.split(cache) if nvfp4.is_cache(cache) else (cache.view(torch.uint8),):
            part[at] = NAN_BYTE
        if descale is not None and descale.dim() == 3:
            descale.view(cache.shape[:-1])[at] = torch.nan


def setting(**values: object) -> Edit:
    return lambda call, _: call.update(values)


def reshaping(**forms: Callable[[Tensor], Tensor]) -> Edit:
    """Leaves alone an argument that the call lacks."""
    return lambda call, _: call.update({n: form(call[n]) for n, form in forms.items() if n in call})


def keep_sequences(call: Call, first: int, end: int) -> None:
    """The others' rows stay where they are, so the offsets need not start at 0."""
    starts = call["cu_seqlens_q"].tolist()
    call["out"][: starts[first]] = call["out"][starts[end] :] = SENTINEL
    for name in call.keys() & {"cu_seqlens_q", "cu_seqlens_k"}:
        call[name] = call[name][first : end + 1]
    padded = ("k", "v") if "seqused_k" in call and "block_table" not in call else ()
    for name in call.keys() & {"seqused_k", "block_table", *padded, *DESCALES}:
        call[name] = call[name][first:end]


def drop_first_sequence(call: Call, _: Generator) -> None:
    keep_sequences(call, 1, len(call["cu_seqlens_q"]) - 1)


def share_two_pages(call: Call, _: Generator) -> None:
    call["block_table"][1:, :2] = call["block_table"][0, :2]


def trim_table(call: Call, _: Generator) -> None:
    """No column is left over, and the longest sequence ends where the table does."""
    call["block_table"] = call["block_table"][
        :, : call["max_seqlen_k"] // call["k"].size(1)
    ].clone()


def free_keys_before_window(call: Call, _: Generator) -> None:
    """As engines do: the pages are gone from the table, and what is left of the last is stale."""
    for sequence, (queries, keys) in enumerate(lengths_of(call)):
        first_seen = max(keys - queries - call["window_size"][0], 0)
        poison_keys(call, sequence, torch.arange(first_seen, device=call["k"].device))
        call["block_table"][sequence, : first_seen // call["k"].size(1)] = -1


def zero_queries(call: Call, _: Generator) -> None:
    """Equal scores are exact in every dtype, so the LSE counts the keys to the last one."""
    for name in call.keys() & {"q", "q_v"}:
        call[name].view(torch.uint8).zero_()


def add_idle_descales(call: Call, _: Generator) -> None:
    """Engines pass them with unquantised tensors too, where they mean nothing."""
    for name in DESCALES[1:] if "indices" in call else DESCALES:
        call.setdefault(name, call["out"].new_full((1,), 3.0, dtype=torch.float32))


def sinks_by_sequence(call: Call, generator: Generator) -> None:
    shape = len(call["cu_seqlens_q"]) - 1, call["q"].size(1)
    call["s_aux"] = 3 * torch.randn(shape, generator=generator, device=generator.device)
