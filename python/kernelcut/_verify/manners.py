"""The ways in which users make the same call: with other strides, far into memory, and in a graph.

They act on whatever tensors a call has, so a new argument gets them all with no edit here.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor
from torch.cuda import CUDAGraph

from kernelcut._verify import far_offsets
from kernelcut._verify.forms import Api, Arguments
from kernelcut._verify.layouts import NAN_BYTE, STRIDE_PATTERNS, StridePattern, bytes_behind
from kernelcut._verify.witness import Check, Fault, Manner, NotTried, Run

_Named = dict[str, Tensor]

_MOST_IDLE_BYTES = 1 << 30


def in_every_manner(check: Check, device: str) -> Iterator[Check]:
    for name, pattern in STRIDE_PATTERNS.items():
        yield replace(check, manner=Manner(name, partial(_with_strides, pattern)))
    yield from at_large_offsets(check, "rows")
    yield from at_large_offsets(check, "heads")
    yield from in_a_graph(check, device)


def at_large_offsets(check: Check, steps: Literal["rows", "heads"]) -> Iterator[Check]:
    axis = 0 if steps == "rows" else -2
    for written, whose in ((False, "inputs"), (True, "results")):
        name = f"with the {steps} of its {whose} at large offsets"
        yield replace(check, manner=Manner(name, partial(_far_apart, axis, written)))


def in_a_graph(check: Check, device: str) -> Iterator[Check]:
    if device.startswith("cuda"):
        yield replace(check, manner=Manner("in a replayed graph", _replayed))


def _with_strides(pattern: StridePattern, run: Run, arguments: Arguments, api: Api) -> Any:
    originals = {name: t for name, t in _movable(arguments, api).items() if name not in api.rigid}
    copies = {name: pattern(t, salt) for salt, (name, t) in enumerate(originals.items())}
    result = _on_copies(run, arguments, api, copies)
    for name in copies.keys() & set(api.written):
        copies[name].view(torch.uint8).fill_(NAN_BYTE)
        if (bytes_behind(copies[name]) != NAN_BYTE).any():
            raise Fault(f"the gaps between the rows of {name} were written")
    return result


def _far_apart(axis: int, written: bool, run: Run, arguments: Arguments, api: Api) -> Any:
    """Inputs and results take turns, because results may not lie among inputs."""
    originals = {
        name: tensor
        for name, tensor in _movable(arguments, api).items()
        if (name in api.written) == written
        and tensor.size(axis) > 1
        and (axis == 0 or (tensor.dim() > 2 and name not in api.rigid))
    }
    copies = far_offsets.spread(list(originals.values()), axis) if originals else []
    return _on_copies(run, arguments, api, dict(zip(originals, copies, strict=True)))


def _replayed(run: Run, arguments: Arguments, _: Api) -> Any:
    """Captures while every tensor holds zeros, so that the host can have noted nothing of use."""
    if os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING", "0") != "0":  # as under a sanitizer
        raise NotTried("no graph can be captured under PYTORCH_NO_CUDA_MEMORY_CACHING")
    tensors = list(_tensors(arguments).values())
    memory = [bytes_behind(tensor) for tensor in tensors]
    contents = [each.clone() for each in memory]

    def restore() -> None:
        for each, content in zip(memory, contents, strict=True):
            each.copy_(content)

    for each in memory:
        each.zero_()
    try:
        graph, result = _captured(run, arguments, tensors[0].device)
    finally:
        restore()
    for _replay in range(2):  # the second meets the counters that the first has left
        for tensor in _tensors({"result": result}).values():
            bytes_behind(tensor).fill_(NAN_BYTE)
        restore()
        graph.replay()
    torch.cuda.synchronize(tensors[0].device)
    return result


def _captured(run: Run, arguments: Arguments, device: torch.device) -> tuple[CUDAGraph, Any]:
    """torch.cuda.graph() would collect garbage and empty the allocator's cache each time."""
    # The memory of dead graphs is never used again, and cannot be released during a capture.
    if torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device) > _MOST_IDLE_BYTES:
        torch.cuda.empty_cache()
    graph, stream = CUDAGraph(), torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
    torch.cuda.synchronize(device)
    with torch.cuda.stream(stream):
        run(arguments)
        stream.synchronize()
        graph.capture_begin()
        try:
            return graph, run(arguments)
        finally:
            graph.capture_end()


def _on_copies(run: Run, arguments: Arguments, api: Api, copies: _Named) -> Any:
    """Makes the call on copies of some tensors, and hands what it wrote back to the originals."""
    originals = _tensors(arguments)
    by_rows = {_rows(originals[name]): copy for name, copy in copies.items()}

    def moved(tensor: Tensor) -> Tensor:
        copy = by_rows.get(_rows(tensor))
        return tensor if copy is None else copy[..., : tensor.size(-1)]

    given = {name: _mapped(moved, value) for name, value in arguments.items()}
    result = run(given)
    written = [name for name in api.written if name in originals]
    for name in written:
        originals[name].copy_(given[name])
    back = {id(given[name]): originals[name] for name in written}
    return _mapped(lambda tensor: back.get(id(tensor), tensor), result)


def _movable(arguments: Arguments, api: Api) -> _Named:
    """The tensors that have rows, less those that are another's leading columns."""
    widest: dict[object, tuple[str, Tensor]] = {}
    for name, tensor in _tensors(arguments).items():
        has_rows = tensor.dim() > 1 and tensor.numel() and tensor.stride(-1) == 1
        if has_rows and all(tensor.stride()) and name not in api.pinned:
            rival = widest.get(_rows(tensor))
            if rival is None or tensor.size(-1) > rival[1].size(-1):
                widest[_rows(tensor)] = name, tensor
    return dict(widest.values())


def _rows(tensor: Tensor) -> object:
    return tensor.data_ptr(), tensor.dtype, tensor.shape[:-1], tensor.stride()


def _tensors(arguments: Arguments) -> _Named:
    flat = dict(arguments)
    for name, value in arguments.items():
        if isinstance(value, tuple):
            flat |= {f"{name}[{index}]": each for index, each in enumerate(value)}
    return {name: value for name, value in flat.items() if isinstance(value, Tensor)}


def _mapped(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(_mapped(change, each) for each in value)
    return change(value) if isinstance(value, Tensor) else value
