"""vLLM's own FlashAttention-3, which has paging. Its planning call is not timed."""

from collections.abc import Iterator
from functools import partial

from vllm.vllm_flash_attn import flash_attn_interface

from kernelcut._bench.workload import Contender
from kernelcut._ops.attention.workloads.problem import Problem

_SPLITS_IN_A_GRAPH = 32  # what vLLM passes when it captures one


def contenders(problem: Problem) -> Iterator[Contender]:
    shape, given = problem.shape, problem.keywords()
    given.pop("num_splits", None)
    # It needs the queries in the cache's dtype. Rounding them is not timed.
    q = problem.q.to(problem.k.dtype)
    if "k_descale" in given:
        given["q_descale"] = given["k_descale"]
    call = partial(
        flash_attn_interface.flash_attn_varlen_func, q, problem.k, problem.v, **given, fa_version=3
    )
    if not problem.pages:
        yield Contender("vllm fa3", call)
        return
    for splits in (0, _SPLITS_IN_A_GRAPH):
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
        name = f"vllm fa3 {splits} splits" if splits else "vllm fa3"
        yield Contender(name, partial(call, scheduler_metadata=plan, num_splits=splits))
