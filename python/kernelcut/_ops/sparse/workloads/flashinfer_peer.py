"""FlashInfer's MLA kernels. Its planning calls are made here, outside the timed part."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate

import torch
from flashinfer import mla
from torch import Tensor

from kernelcut._bench.workload import Contender
from kernelcut._ops.attention.workloads.problem import Problem


def _contender(
    problem: Problem,
    cache: Tensor,
    q_starts: list[int],
    pages: Sequence[Tensor],
    lengths: tuple[int, ...],
) -> Contender:
    q, (score_dims, latent_dims) = problem.q, problem.shape.head_dim
    workspace = torch.zeros(128 << 20, dtype=torch.uint8, device=q.device)
    backend = "fa3" if torch.cuda.get_device_capability()[0] == 9 else "fa2"
    wrapper = mla.BatchMLAPagedAttentionWrapper(workspace, backend=backend)
    starts = map(problem.int32, (q_starts, [0, *accumulate(map(len, pages))]))
    wrapper.plan(
        metadata=mla.MLAPlanMetadata.csr(*starts, torch.cat(list(pages)), problem.int32(lengths)),
        num_heads=q.shape[1],
        head_dim_ckv=latent_dims,
        head_dim_kpe=score_dims - latent_dims,
        page_size=cache.shape[1],
        causal=True,
        sm_scale=score_dims**-0.5,
        q_data_type=q.dtype,
        kv_data_type=cache.dtype,
    )
    out = torch.empty_like(q[..., :latent_dims])
    return Contender("flashinfer", partial(wrapper.run, query=q, kv_cache=cache, out=out))


def dense(problem: Problem) -> Iterator[Contender]:
    cache = problem.k.squeeze(2)
    yield _contender(problem, cache, problem.q_starts, problem.pages, problem.shape.keys)


def sparse(problem: Problem, slots: Tensor) -> Iterator[Contender]:
    """Each token is a sequence over pages of one key."""
    tokens, top_k = slots.shape
    cache = problem.k.flatten(0, 1)
    yield _contender(problem, cache, list(range(tokens + 1)), list(slots), (top_k,) * tokens)
