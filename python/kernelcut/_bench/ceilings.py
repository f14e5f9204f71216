"""Calls that do a workload's reading, copying or multiplying and nothing else."""

import importlib
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from kernelcut._bench.workload import Contender

_GEMM_SIZE = 8192


def read(storage: Tensor, count: int) -> Iterator[Contender]:
    """Reads the first `count` bytes of a contiguous tensor."""
    words = storage.flatten().view(torch.float32)[: count // 4]
    yield Contender("read by torch.sum", words.sum)
    if words.is_cuda:
        kernel = importlib.import_module("kernelcut._bench.read_kernel")
        yield Contender("read by triton", partial(kernel.read, words))


def copy(count: int, device: str) -> Iterator[Contender]:
    """Moves `count` bytes in all: it reads half, and writes half."""
    source = torch.randn(count // 8, device=device)
    target = torch.empty_like(source)
    yield Contender("copy by copy_", partial(target.copy_, source))
    yield Contender("copy by torch.neg", partial(torch.neg, source, out=target))


def gemm(flops: int, dtype: torch.dtype) -> Iterator[Contender]:
    """Does `flops` at the rate of a large square product on the GPU, in bf16, fp16 or e4m3."""
    a, b = torch.randn(2, _GEMM_SIZE, _GEMM_SIZE, device="cuda").to(dtype)
    call = partial(torch.mm, a, b.T)
    if dtype.itemsize == 1:
        one = torch.ones((), device="cuda")
        call = partial(torch._scaled_mm, a, b.T, one, one, out_dtype=torch.bfloat16)
    name = f"{str(dtype).removeprefix('torch.')} GEMM"
    yield Contender(name, call, time_scale=flops / (2 * _GEMM_SIZE**3))
