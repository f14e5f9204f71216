"""vLLM's own FlashAttention-3 and -4, which have paging. A planning call is not timed."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import Tensor
from vllm.vllm_flash_attn import flash_attn_interface

from kernelcut._bench.workload import Contender
from kernelcut._ops.attention.workloads.problem import Problem

_SPLITS_IN_A_GRAPH = 32  # what vLLM passes when it captures one
_MOST_SPLIT_QUERIES = 1024  # with more, the scratch of so many splits fills the GPU
_WIDE = 512  # the head dim at which FlashAttention-4 takes 16-bit queries over an FP8 cache


def _arguments(problem: Problem, rounds_queries: bool) -> tuple[Tensor, dict[str, Any]]:
    """The queries and the keywords. Rounding the queries to the cache's dtype is not timed."""
    given = problem.keywords()
    given.pop("num_splits", None)
    if not rounds_queries:
        return problem.q, given
    if "k_descale" in given:
        given["q_descale"] = given["k_descale"]
    return problem.q.to(problem.k.dtype), given


def _splits(problem: Problem) -> tuple[int, ...]:
    if problem.shape.num_splits:
        return (problem.shape.num_splits,)
    return (0, _SPLITS_IN_A_GRAPH) if len(problem.q) <= _MOST_SPLIT_QUERIES else (0,)


def _name(kernel: str, splits: int) -> str:
    return f"vllm {kernel} {splits} splits" if splits > 1 else f"vllm {kernel}"


def fa4(problem: Problem) -> Iterator[Contender]:
    q, given = _arguments(problem, rounds_queries=problem.shape.head_dim[0] != _WIDE)
    call = partial(
        flash_attn_interface.flash_attn_varlen_func, q, problem.k, problem.v, **given, fa_version=4
    )
    for splits in _splits(problem):
        yield Contender(_name("fa4", splits), partial(call, num_splits=splits))


def fa3(problem: Problem) -> Iterator[Contender]:
    shape = problem.shape
    q, given = _arguments(problem, rounds_queries=True)
    call = partial(
        flash_attn_interface.flash_attn_varlen_func, q, problem.k, problem.v, **given, fa_version=3
    )
    if not problem.pages:
        yield Contender("vllm fa3", call)
        return
    for splits in _splits(problem):
        plan = flash_attn_interface.get_scheduler_metadata(
            len(shape.keys),
            max(shape.queries),
            max(shape.keys),
            shape.heads,
            shape.kv_heads,
            shape.head_dim[0],
            given["seqused_k"],
            qkv_dtype=q.dtype,
            headdim_v=shape.head_dim[1],
            cu_seqlens_q=given["cu_seqlens_q"],
            page_size=shape.page,
            causal=True,
            window_size=given.get("window_size", (-1, -1)),
            has_softcap=bool(shape.softcap),
            num_splits=splits,
        )
        planned = partial(call, scheduler_metadata=plan, num_splits=splits)
        yield Contender(_name("fa3", splits), planned)
