"""Streams, graphs, threads and devices."""

import contextvars
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate

import pytest
import torch
from attention_helpers import assert_right, random_call, run
from tensors import assert_identical, ints

from kernelcut import flash_attn_varlen_func

BUSY_CYCLES = 500_000_000


@pytest.mark.parametrize(
    ("captured", "replayed"),
    [
        pytest.param([1, 1, 1, 1], [1, 1, 1, 1], id="decode"),
        pytest.param([4, 4, 4, 4], [4, 0, 2, 3], id="speculative"),
        pytest.param([64, 64, 64, 64], [40, 64, 20, 64], id="prefill"),
        pytest.param([64, 64, 64, 64], [1, 64, 3, 1], id="prefill to mixed"),
        pytest.param([200, 1, 1, 1], [1, 2, 9, 180], id="mixed"),
    ],
)
@pytest.mark.parametrize("kv", ["bf16", "e4m3"])
@pytest.mark.parametrize("splits", [0, 1])
def test_graph_replay_follows_the_lengths(gpu, captured, replayed, kv, splits):
    lengths = [(queries, 4096) for queries in captured]
    dtypes = ("bf16", kv, "bf16")
    call = random_call(gpu, lengths, dtypes, layout=16, causal=True, num_splits=splits)
    call["out"] = None
    call["seqused_k"].fill_(64)
    run(call)  # loads the kernels
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out, lse = flash_attn_varlen_func(**call)

    for q_lens, k_lens in ((replayed, [129, 1, 0, 4096]), (captured, [4096, 64, 2000, 7])):
        call["cu_seqlens_q"].copy_(ints([0, *accumulate(q_lens)], gpu))
        call["seqused_k"].copy_(ints(k_lens, gpu))
        for _ in range(2):
            out.fill_(torch.nan)
            graph.replay()
            assert_right(call, (out, lse))
        assert_identical((out[: sum(q_lens)], lse.T[: sum(q_lens)]), run(call))


def test_runs_on_the_current_stream_and_never_waits(gpu):
    call = random_call(gpu, layout=16, causal=True)
    wanted, _ = run(call)
    q = call["q"].clone()
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        run(call)  # a stream's first allocations may wait for the device
        call["q"].fill_(torch.nan)
        torch.cuda._sleep(BUSY_CYCLES)
        call["q"].copy_(q)
        torch.cuda.set_sync_debug_mode("error")
        try:
            out, _ = flash_attn_varlen_func(**call)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert not stream.query(), "the call waited for the GPU"
    stream.synchronize()
    assert_identical(out[: len(wanted)], wanted)


def test_streams_that_overlap(gpu):
    lengths = [(600, 900), (1, 8000), (2, 300)]
    calls = [random_call(gpu, lengths, layout=16, causal=True, seed=seed) for seed in range(4)]
    wanted = [run(call)[0] for call in calls]
    streams = [torch.cuda.Stream() for _ in calls]
    torch.cuda.synchronize()
    results = []
    for _ in range(10):
        for stream, call, right in zip(streams, calls, wanted, strict=True):
            with torch.cuda.stream(stream):
                results.append((flash_attn_varlen_func(**call | {"out": None})[0], right))
    torch.cuda.synchronize()
    for out, right in results:
        assert_identical(out[: len(right)], right)


def test_calls_from_several_threads(device):
    calls = [random_call(device, causal=True, num_splits=1, seed=seed) for seed in range(8)]
    wanted = [run(call) for call in calls]
    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(contextvars.copy_context().run, run, call) for call in calls]
    assert_identical([future.result() for future in futures], wanted)


def test_runs_on_the_tensors_device_and_restores_the_current_one(gpu):
    last = torch.cuda.device_count() - 1
    with torch.cuda.device(last):
        assert_right(random_call(gpu))
        assert torch.cuda.current_device() == last


def test_a_gpu_stays_in_bounds_on_bad_lengths(gpu):
    call = random_call(gpu, layout=16)
    call["seqused_k"][1:3] = ints([2**31 - 1, -5], gpu)
    call["block_table"][3] = 2**30
    result = flash_attn_varlen_func(**call)
    assert_right(call | {"seqused_k": ints([300, 0, 0, 0], gpu)}, result, sequences=[0, 2])
