"""Runs a model's indexer, top-k and sparse MLA on the installed kernelcut, against float64.

Usage: python sparse_layer.py CONFIG.json. It prints what is wrong with each run, as JSON.
"""

import json
import sys
from pathlib import Path

import torch

import kernelcut
from kernelcut._ops.attention import reference
from kernelcut._ops.indexer.calls import Draws, wrong_with_top_k
from kernelcut._ops.sparse.workloads.step import Step
from kernelcut._runtime.devices import local_implementations
from kernelcut._runtime.routing import use_implementation


def prefill(draws, topk):
    """The last 4 tokens of a sequence that outgrows the top k, and all 3 of another."""
    long = 2 * topk + 5
    ends = [*range(long - 3, long + 1), *range(long + 1, long + 4)]
    inputs = draws.contiguous(long + 3, [0] * 4 + [long] * 3, ends)
    layout = {
        "cu_seqlens_q": inputs.ends.new_tensor([0, 4, 7]),
        "cu_seqlens_k": inputs.ends.new_tensor([0, long, long + 3]),
    }
    return inputs, (long + 3,), layout


def decode(draws, topk):
    """Two tokens a sequence. The indexer's cache and the latent one share their block table."""
    inputs = draws.paged([3 * topk + 1, 70, topk + 1], next_n=2)
    layout = {
        "cu_seqlens_q": inputs.lengths.new_tensor([0, 2, 4, 6]),
        "seqused_k": inputs.lengths,
        "block_table": inputs.block_table,
    }
    return inputs, inputs.kv_cache.shape[:2], layout


def wrong_with_layer(config, phase, device):
    topk, rank, rope = config["index_topk"], config["kv_lora_rank"], config["qk_rope_head_dim"]
    # Whole numbers, so that rounding cannot make float64 choose other keys.
    draws = Draws(config["index_n_heads"], config["index_head_dim"], device, exact=True)
    inputs, cache_shape, layout = phase(draws, topk)
    latent = {"dtype": getattr(torch, config["dtype"]), "device": device}
    q = torch.randn(len(inputs.weights), config["num_attention_heads"], rank + rope, **latent)
    cache = torch.randn(*cache_shape, 1, rank + rope, **latent)
    operands = (q, cache, cache[..., :rank])
    layout["softmax_scale"] = (config["qk_nope_head_dim"] + rope) ** -0.5

    best = inputs.expected().top_k(topk)
    expected = reference.sparse_attention(*operands, best, **layout)
    problems = []
    for indices in (inputs.top_k_of(inputs.logits(clean=False), topk), inputs.indexer_topk(topk)):
        out, lse = kernelcut.sparse_attention(*operands, indices, **layout, return_softmax_lse=True)
        problems += wrong_with_top_k(indices, best)
        problems += map(str, reference.compare(expected, out, lse))
    return problems


if __name__ == "__main__":
    config, report = json.loads(Path(sys.argv[1]).read_bytes()), {}
    heads = config["num_attention_heads"]
    torch.manual_seed(0)
    for implementation, device in local_implementations().items():
        with use_implementation(implementation):
            for phase in (prefill, decode):
                report[f"{implementation} {phase.__name__}"] = wrong_with_layer(
                    config, phase, device
                )
            step = Step([3000, 70], heads, config["index_n_heads"], config["index_topk"], device)
            report[f"{implementation} step"] = step.faults(step())
    print(json.dumps(report))
