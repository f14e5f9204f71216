"""FlashMLA, as vLLM builds it. Its planning, and the padding of few heads, are not timed."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from kernelcut._bench import vllm_libraries
from kernelcut._bench.workload import Contender
from kernelcut._ops.attention.workloads.problem import Problem
from kernelcut._ops.sparse import scaled_rows
from kernelcut.codegen.families.dims import LATENT_DIMS

_HEAD_STEP = 64  # of its sparse decode
_Call = Callable[[], tuple[Tensor, ...]]


def _contender(problem: Problem, call: _Call) -> Contender:
    heads = problem.shape.heads
    return Contender(
        "flashmla",
        lambda: call()[0],
        to_our_layout=lambda out: out[..., :heads, :].flatten(0, -3),
    )


def dense(problem: Problem) -> Iterator[Contender]:
    flashmla, keywords = vllm_libraries.flashmla(), problem.keywords()
    q, table, lengths = problem.batched(problem.q), keywords["block_table"], keywords["seqused_k"]
    if problem.shape.kv == "bf16":
        operands = q, problem.k, table, lengths, LATENT_DIMS, flashmla.get_mla_metadata()[0]
        yield _contender(problem, partial(flashmla.flash_mla_with_kvcache, *operands, causal=True))
        return
    ops, one = torch.ops._flashmla_extension_C, torch.ones(1, device=q.device)
    plan = ops.get_mla_decoding_metadata_dense_fp8(lengths, q.shape[1] * q.shape[2], 1)
    # Over an FP8 cache it takes FP8 queries alone.
    operands = q.to(problem.k.dtype), problem.k, LATENT_DIMS, lengths, table, q.shape[-1] ** -0.5
    yield _contender(problem, partial(ops.fwd_kvcache_mla_fp8, *operands, True, *plan, one, one))


def sparse(problem: Problem, slots: Tensor) -> Iterator[Contender]:
    flashmla, q, cache = vllm_libraries.flashmla(), problem.q, problem.k
    if scaled_rows.is_cache(cache):
        plan = flashmla.get_mla_metadata()[0]
        call = sparse_decode(problem.batched(padded_heads(q)), cache, problem.batched(slots), plan)
    else:
        operands = q, cache.flatten(0, 1), slots[:, None], q.shape[-1] ** -0.5
        call = partial(flashmla.flash_mla_sparse_fwd, *operands)
    yield _contender(problem, call)


def padded_heads(q: Tensor) -> Tensor:
    return torch.nn.functional.pad(q, (0, 0, 0, -q.shape[-2] % _HEAD_STEP))


def sparse_decode(q: Tensor, cache: Tensor, slots: Tensor, plan: object) -> _Call:
    decode = vllm_libraries.flashmla().flash_mla_with_kvcache
    return partial(
        decode, q, cache, None, None, LATENT_DIMS, plan, is_fp8_kvcache=True, indices=slots
    )
