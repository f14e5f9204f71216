"""kernelcut and its peers, as calls that are ready to be timed.

A peer is a function, named as on the command line, that yields its ways to serve a problem.
"""

import importlib
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import kernelcut
from kernelcut._bench.workload import Contender
from kernelcut._ops.attention.workloads.problem import Problem


def ours(problem: Problem) -> Contender:
    call = partial(kernelcut.flash_attn_varlen_func, problem.q, problem.k, problem.v)
    return Contender("kernelcut", partial(call, **problem.keywords()))


def sdpa_contender(
    name: str, backend: SDPBackend, problem: Problem, k: Tensor, v: Tensor
) -> Contender:
    q = problem.batched(problem.q).transpose(1, 2)
    # SDPA aligns its causal mask top-left, and a single query sees every key.
    call = partial(scaled_dot_product_attention, q, k, v, is_causal=q.shape[2] > 1, enable_gqa=True)
    return Contender(
        name, call, partial(sdpa_kernel, backend), lambda out: out.transpose(1, 2).flatten(0, 1)
    )


def _gpu_sdpa(name: str, backend: SDPBackend, problem: Problem) -> Iterator[Contender]:
    shape = problem.shape
    if problem.q.is_cuda and not problem.pages and shape.kv == "bf16" and shape.is_plain:
        k, v = (problem.batched(x).transpose(1, 2) for x in (problem.k, problem.v))
        yield sdpa_contender(name, backend, problem, k, v)


def sdpa(problem: Problem) -> Iterator[Contender]:
    """torch's fused CPU kernel. It has no paging, so it gets a head-major copy of K and V."""
    if problem.q.is_cpu:
        sequences = map(problem.sequence_kv, range(len(problem.shape.keys)))
        k, v = (torch.stack(x).transpose(1, 2).contiguous() for x in zip(*sequences, strict=True))
        yield sdpa_contender("sdpa", SDPBackend.FLASH_ATTENTION, problem, k, v)


def fa2(problem: Problem) -> Iterator[Contender]:
    if problem.k.shape[-1] == problem.v.shape[-1]:
        yield from _gpu_sdpa("fa2", SDPBackend.FLASH_ATTENTION, problem)


def cudnn(problem: Problem) -> Iterator[Contender]:
    yield from _gpu_sdpa("cudnn", SDPBackend.CUDNN_ATTENTION, problem)


def fa3(problem: Problem) -> Iterator[Contender]:
    if not problem.q.is_cuda or problem.pages or problem.shape.window or problem.shape.sinks:
        return
    library = importlib.import_module("fa3_fwd_interface")
    shape, operands = problem.shape, (problem.q, problem.k, problem.v)
    options = {**problem.features(), **problem.descales()}
    dense = partial(library.flash_attn_func, *map(problem.batched, operands), **options)
    yield Contender("fa3", dense, to_our_layout=lambda out: out.flatten(0, 1))
    starts = problem.int32(problem.q_starts), problem.int32(problem.k_starts)
    longest = max(shape.queries), max(shape.keys)
    varlen = partial(library.flash_attn_varlen_func, *operands, *starts, *longest, **options)
    yield Contender("fa3 varlen", varlen)


def flashinfer(problem: Problem) -> Iterator[Contender]:
    # Each further head dim or query dtype would cost minutes of compilation.
    shape = problem.shape
    if problem.q.is_cuda and shape.head_dim == (128, 128) and shape.q == "bf16" and shape.is_plain:
        yield from importlib.import_module(f"{__package__}.flashinfer_peer").contenders(problem)


def vllm(problem: Problem) -> Iterator[Contender]:
    if problem.q.is_cuda:
        yield from importlib.import_module(f"{__package__}.vllm_peer").fa3(problem)


def fa4(problem: Problem) -> Iterator[Contender]:
    """It compiles for each shape, so only the rows where it may be the best peer list it."""
    if problem.q.is_cuda:
        yield from importlib.import_module(f"{__package__}.vllm_peer").fa4(problem)


def xqa(problem: Problem) -> Iterator[Contender]:
    """FlashInfer's copy of TensorRT-LLM's decode kernel. It multiplies an FP8 cache in FP8."""
    shape = problem.shape
    decodes = set(shape.queries) == {1} and shape.page in (16, 32, 64, 128) and shape.q == "bf16"
    if not problem.q.is_cuda or not decodes or shape.softcap or len(set(shape.head_dim)) > 1:
        return
    attend = importlib.import_module("flashinfer.xqa").xqa
    given, out = problem.keywords(), torch.empty_like(problem.q)
    semaphores, workspace = (out.new_zeros(size << 20, dtype=torch.uint8) for size in (8, 248))
    options = {"sliding_win_size": shape.window or 0}
    if shape.sinks:
        options["sinks"] = given["s_aux"].float().view(shape.kv_heads, -1)
    cache = problem.k, problem.v, given["block_table"], given["seqused_k"][:, None]
    arguments = problem.q[:, None], *cache, out[:, None], workspace, semaphores

    def call() -> Tensor:
        attend(*arguments, shape.kv_heads, shape.page, **options)
        return out

    yield Contender("xqa", call)


def default(problem: Problem) -> Iterator[Contender]:
    """kernelcut itself, free to choose its splits."""
    free = replace(problem, shape=replace(problem.shape, num_splits=0))
    yield replace(ours(free), name="num_splits=0")


PEERS = {
    peer.__name__: peer for peer in (sdpa, fa2, cudnn, fa3, fa4, flashinfer, vllm, xqa, default)
}
