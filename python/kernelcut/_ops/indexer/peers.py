"""DeepGEMM's logits and vLLM's top-k, as vLLM builds them. DeepGEMM's planning is not timed."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from kernelcut._bench import vllm_libraries
from kernelcut._bench.workload import Contender
from kernelcut._ops.indexer.calls import Contiguous, Inputs, Paged
from kernelcut._ops.indexer.reference import decode_ends

_WORKSPACE_BYTES = 1 << 20
_MOST_COOPERATIVE_ROWS, _MOST_DECODE_ROWS = 64, 256


def row_ends(inputs: Inputs) -> Tensor:
    if isinstance(inputs, Contiguous):
        return inputs.ends
    assert isinstance(inputs, Paged)
    return decode_ends(inputs.lengths, inputs.q.shape[1]).int()


def deep_gemm_logits(inputs: Inputs) -> Callable[[], Tensor]:
    """It cleans nothing, and starts each row at its first key."""
    deep_gemm = vllm_libraries.deep_gemm()
    if isinstance(inputs, Contiguous):
        q, *rest = inputs.arguments
        return partial(deep_gemm.fp8_fp4_mqa_logits, (q, None), *rest, len(inputs.k))
    assert isinstance(inputs, Paged)
    q, cache, weights, _, table = inputs.arguments
    ends = row_ends(inputs).view(q.shape[:2])
    plan = deep_gemm.get_paged_mqa_logits_metadata(ends, cache.shape[1], deep_gemm.get_num_sms())
    operands = (q, None), cache, weights, ends, table, plan, inputs.width
    return partial(deep_gemm.fp8_fp4_paged_mqa_logits, *operands)


def vllm_selections(ends: Tensor, k: int) -> Iterator[tuple[str, Callable[[Tensor], Tensor]]]:
    """Each of vLLM's kernels that takes so many rows, as a function of their logits."""
    ops, rows = vllm_libraries.load("_C_stable_libtorch")._C, len(ends)
    starts = torch.zeros_like(ends)

    def with_workspace(op: Callable[..., None]) -> Callable[[Tensor, Tensor], None]:
        workspace = ends.new_zeros(_WORKSPACE_BYTES, dtype=torch.uint8)
        return lambda logits, out: op(logits, ends, out, workspace, k, logits.shape[1])

    def by_row(logits: Tensor, out: Tensor) -> None:
        if rows <= _MOST_DECODE_ROWS:
            ops.top_k_per_row_decode(logits, 1, ends, out, rows, *logits.stride(), k)
        else:
            ops.top_k_per_row_prefill(logits, starts, ends, out, rows, *logits.stride(), k)

    def select(kernel: Callable[[Tensor, Tensor], None], out: Tensor, logits: Tensor) -> Tensor:
        kernel(logits, out)
        return out

    kernels = {"per row": by_row, "persistent": with_workspace(ops.persistent_topk)}
    if rows <= _MOST_COOPERATIVE_ROWS:
        kernels["cooperative"] = with_workspace(ops.cooperative_topk)
    for name, kernel in kernels.items():
        yield f"vllm {name}", partial(select, kernel, ends.new_empty(rows, k))


def vllm_top_k(
    logits: Callable[[], Tensor], ends: Tensor, k: int, prefix: str = ""
) -> Iterator[Contender]:
    def chained(select: Callable[[Tensor], Tensor]) -> Tensor:
        return select(logits())

    for name, select in vllm_selections(ends, k):
        yield Contender(prefix + name, partial(chained, select), to_our_layout=ascending)


def ascending(indices: Tensor) -> Tensor:
    return indices.sort().values.int()
