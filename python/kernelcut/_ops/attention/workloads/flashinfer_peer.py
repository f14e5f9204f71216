"""FlashInfer's kernels. Its planning calls are made here, outside the timed part."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate
from typing import Any

import flashinfer
import torch
from torch import Tensor

from kernelcut._bench.workload import Contender
from kernelcut._ops.attention.workloads.problem import Problem


def _workspace(problem: Problem) -> Tensor:
    return torch.zeros(256 << 20, dtype=torch.uint8, device=problem.q.device)


def _page_lists(problem: Problem, sequences: range) -> tuple[Tensor, Tensor, Tensor]:
    """Where each sequence's pages start, the pages, and how full each last one is."""
    pages = [problem.pages[index] for index in sequences]
    filled = [(problem.shape.keys[index] - 1) % problem.k.shape[1] + 1 for index in sequences]
    return problem.int32([0, *accumulate(map(len, pages))]), torch.cat(pages), problem.int32(filled)


def _plan(wrapper: Any, problem: Problem, *arguments: object, **options: object) -> None:
    wrapper.plan(*arguments, q_data_type=problem.q.dtype, kv_data_type=problem.k.dtype, **options)


def _paged_call(
    wrapper: Any, problem: Problem, sequences: range, out: Tensor
) -> Callable[[], Tensor]:
    rows = slice(problem.q_starts[sequences.start], problem.q_starts[sequences.stop])
    return partial(wrapper.run, problem.q[rows], (problem.k, problem.v), out=out[rows])


def _sizes(problem: Problem) -> tuple[int, int, int]:
    return problem.shape.heads, problem.shape.kv_heads, problem.shape.head_dim[0]


def _ragged_prefill(problem: Problem, backend: str) -> Callable[[], Tensor]:
    wrapper = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(_workspace(problem), backend=backend)
    starts = problem.int32(problem.q_starts), problem.int32(problem.k_starts)
    _plan(wrapper, problem, *starts, *_sizes(problem), causal=True)
    return partial(wrapper.run, problem.q, problem.k, problem.v, out=torch.empty_like(problem.q))


def _paged_prefill(problem: Problem, count: int, out: Tensor, backend: str) -> Callable[[], Tensor]:
    """Serves the first `count` sequences."""
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(_workspace(problem), backend=backend)
    lists = problem.int32(problem.q_starts[: count + 1]), *_page_lists(problem, range(count))
    _plan(wrapper, problem, *lists, *_sizes(problem), problem.shape.page, causal=True)
    return _paged_call(wrapper, problem, range(count), out)


def _decode(problem: Problem, first: int, out: Tensor, tensor_cores: bool) -> Callable[[], Tensor]:
    """Serves the sequences from `first` on."""
    sequences = range(first, len(problem.pages))
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
        _workspace(problem), use_tensor_cores=tensor_cores, backend="fa2"
    )
    _plan(wrapper, problem, *_page_lists(problem, sequences), *_sizes(problem), problem.shape.page)
    return _paged_call(wrapper, problem, sequences, out)


def _two_calls(problem: Problem, chunks: int, backend: str) -> Callable[[], Tensor]:
    out = torch.empty_like(problem.q)
    prefill = _paged_prefill(problem, chunks, out, backend)
    decode = _decode(problem, chunks, out, tensor_cores=True)

    def call() -> Tensor:
        prefill()
        decode()
        return out

    return call


def contenders(problem: Problem) -> Iterator[Contender]:
    """A paged batch holds its prefill chunks first, and then its one-query decodes."""
    backend = "fa3" if torch.cuda.get_device_capability()[0] == 9 else "fa2"
    batch = len(problem.shape.queries)
    chunks = batch - problem.shape.queries.count(1)
    if not problem.pages:
        yield Contender("flashinfer", _ragged_prefill(problem, backend))
    elif chunks == 0:
        for cores in ("tensor", "CUDA"):
            call = _decode(problem, 0, torch.empty_like(problem.q), tensor_cores=cores == "tensor")
            yield Contender(f"flashinfer {cores} cores", call)
    else:
        if chunks < batch:
            yield Contender("flashinfer two calls", _two_calls(problem, chunks, backend))
        call = _paged_prefill(problem, batch, torch.empty_like(problem.q), backend)
        yield Contender("flashinfer", call)
