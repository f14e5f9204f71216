"""Attention over a context that is sharded across ranks, checked against unsharded attention.

    torchrun --standalone --nproc-per-node 2 examples/context_parallel.py

With a GPU for each rank it uses NCCL. Otherwise it uses gloo and the CPU.
"""

import os
import sys

import torch
import torch.distributed as dist
from torch import Tensor

from kernelcut import AttentionState, flash_attn_varlen_func
from kernelcut.distributed import cp_lse_ag_out_rs

CONTEXT, NEW_TOKENS, HEAD_DIM = 1000, 5, 128
KV_HEADS_PER_RANK, QUERIES_PER_KV_HEAD = 2, 4


def attend(q: Tensor, k: Tensor, v: Tensor, causal: bool, sinks: Tensor | None) -> AttentionState:
    """Attention over one sequence."""
    out, lse = flash_attn_varlen_func(
        q,
        k,
        v,
        max_seqlen_q=len(q),
        cu_seqlens_q=q.new_tensor([0, len(q)], dtype=torch.int32),
        max_seqlen_k=len(k),
        cu_seqlens_k=q.new_tensor([0, len(k)], dtype=torch.int32),
        causal=causal,
        s_aux=sinks,
        return_softmax_lse=True,
    )
    return AttentionState.from_flash_attn(out, lse)


def relative_error(device: torch.device) -> float:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    kv_heads = KV_HEADS_PER_RANK * ranks
    heads = kv_heads * QUERIES_PER_KV_HEAD
    torch.manual_seed(0)  # every rank makes the whole problem, so that it can check its result
    q = torch.randn(NEW_TOKENS, heads, HEAD_DIM).to(device, torch.bfloat16)
    k, v = torch.randn(2, CONTEXT + NEW_TOKENS, kv_heads, HEAD_DIM).to(device, torch.bfloat16)
    sinks = (torch.randn(heads) + 6).to(device)

    def own_heads(x: Tensor) -> Tensor:
        return x.chunk(ranks, dim=1)[rank]

    # Every head attends to this rank's keys of the context. Only one rank counts the sinks.
    keys = slice(rank, CONTEXT, ranks)
    local = attend(q, k[keys], v[keys], causal=False, sinks=sinks if rank == 0 else None)
    # After the exchange, this rank's heads have seen the whole context.
    out, lse = cp_lse_ag_out_rs(local.out, local.to(lse_layout="TH").lse, return_lse=True)
    context = AttentionState(out, lse, lse_base="e", lse_layout="TH")
    # The new tokens attend to each other, which needs no other rank.
    new_k, new_v = own_heads(k[CONTEXT:]), own_heads(v[CONTEXT:])
    new = attend(own_heads(q), new_k, new_v, causal=True, sinks=None)
    merged = context.merge(new).out.float()

    whole = own_heads(attend(q, k, v, causal=True, sinks=sinks).out).float()
    return float((merged - whole).norm() / whole.norm())


def main() -> int:
    if "LOCAL_RANK" not in os.environ:
        sys.exit(__doc__)
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
        dist.init_process_group("nccl", device_id=device)
    else:
        device = torch.device("cpu")
        dist.init_process_group("gloo")
    error = relative_error(device)
    print(f"rank {dist.get_rank()} on {dist.get_backend()}: relative error {error:.1e}\n", end="")
    dist.destroy_process_group()
    return 0 if error < 2 * torch.finfo(torch.bfloat16).eps else 1


if __name__ == "__main__":
    sys.exit(main())
