"""One step of one layer, driven as vLLM's runner would, and attention in float64 to judge it."""

from itertools import accumulate
from types import SimpleNamespace

import torch
from vllm.v1.attention.backend import CommonAttentionMetadata

PAGE, WIDTH = 16, 5
QUERIES, KEYS = [1, 3, 30], [70, 41, 50]
HEADS, PAGES, TOKENS, FP8 = 4, len(KEYS) * WIDTH, sum(QUERIES) + 2, torch.float8_e4m3fn


def normal(*shape):
    return torch.randn(shape).bfloat16()


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def rounded(tensor, scale):
    scale = torch.as_tensor(scale, dtype=torch.float32)[..., None]
    return (tensor.float() / scale).to(FP8).float() * scale


def held_by(rank, length, interleave):
    """The keys that one of two ranks holds."""
    return [key for key in range(length) if key // interleave % 2 == rank]


def table():
    generator = torch.Generator().manual_seed(0)
    return torch.randperm(len(KEYS) * WIDTH, generator=generator).int().view(-1, WIDTH)


def slots(sequence, count):
    positions = torch.arange(count)
    return table()[sequence, positions // PAGE] * PAGE + positions % PAGE


def step(**changes):
    """It has two rows, and one request, that only pad a graph."""
    offsets = ints([0, *accumulate(QUERIES), sum(QUERIES)])
    fields = {
        "query_start_loc": offsets,
        "query_start_loc_cpu": offsets,
        "seq_lens": ints([*KEYS, 0]),
        "seq_lens_cpu_upper_bound": ints([*KEYS, 0]),
        "num_reqs": len(KEYS) + 1,
        "num_actual_tokens": sum(QUERIES) + 2,
        "max_query_len": max(QUERIES),
        "max_seq_len": max(KEYS),
        "block_table_tensor": torch.cat([table(), ints([[0] * WIDTH])]),
        "slot_mapping": torch.empty(0),
    }
    return CommonAttentionMetadata(**fields | changes)


def config_of(layer, ranks=1, interleave=1):
    """What a builder reads of vLLM's config."""
    return SimpleNamespace(
        compilation_config=SimpleNamespace(
            static_forward_context={"layer": layer}, max_cudagraph_capture_size=None
        ),
        parallel_config=SimpleNamespace(
            decode_context_parallel_size=ranks, cp_kv_cache_interleave_size=interleave
        ),
        scheduler_config=SimpleNamespace(max_num_batched_tokens=64, max_num_seqs=4),
    )


def scales(k=1.0, v=1.0, q=1.0, **others):
    named = {"_q_scale": q, "_k_scale": k, "_v_scale": v}
    others = {"use_mm_prefix": True, "mm_prefix_clamp_sliding_window": False} | others
    return SimpleNamespace(**{name: torch.tensor(each) for name, each in named.items()}, **others)


def causal(sequence, p, j):
    return j <= p


def assert_attends(out, q, keys, values, scale, sees=causal, slopes=None, sinks=None):
    """``keys`` and ``values`` list each sequence's. ``sees`` takes positions p and keys j."""
    for sequence, end in enumerate(accumulate(QUERIES)):
        rows = slice(end - QUERIES[sequence], end)
        k, v = (each[sequence].double() for each in (keys, values))
        k, v = (each.repeat_interleave(q.shape[1] // each.shape[1], 1) for each in (k, v))
        j = torch.arange(len(k))
        p = j[-QUERIES[sequence] :, None]
        scores = torch.einsum("thd,jhd->htj", q[rows].double(), k) * scale
        if slopes:
            scores -= torch.tensor(slopes)[:, None, None] * (p - j).abs()
        weights = scores.masked_fill(~sees(sequence, p, j), -torch.inf).exp()
        total = weights.sum(-1, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
        wanted = torch.einsum("htj,jhd->thd", weights / total, v)
        torch.testing.assert_close(out[rows].double(), wanted, atol=2**-7, rtol=2**-7)
