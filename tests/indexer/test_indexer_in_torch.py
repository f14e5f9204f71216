"""The indexer under torch.compile, in CUDA graphs, on threads, and on the reference fallback."""

from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import replace

import pytest
import torch
from tensors import assert_identical

import kernelcut
from kernelcut import _C
from kernelcut._ops.indexer.calls import Draws, Paged, top_k_in_ranges
from kernelcut._ops.indexer.reference import Scores
from kernelcut._runtime.routing import Router, routed
from kernelcut._runtime.switches import Switches


@pytest.fixture(params=["contiguous", "paged"])
def inputs(request, device):
    draws = Draws(32, 128, device, exact=True)
    if request.param == "paged":
        return draws.paged([4096, 4000, 300, 4096], next_n=2)
    return draws.contiguous(4096, [0, 1, 0, 0], [4096, 4000, 300, 4096])


def every_call(inputs):
    logits = inputs.logits()
    return logits, inputs.top_k_of(logits, 64), inputs.indexer_topk(64)


def test_the_calls_compile_into_one_graph(inputs):
    torch.compiler.reset()
    wanted = every_call(inputs)
    assert_identical(torch.compile(every_call, fullgraph=True, backend="aot_eager")(inputs), wanted)


def test_the_ops_keep_torchs_contract(device):
    draws, ops = Draws(32, 128, device), torch.ops.kernelcut
    plain, paged = draws.contiguous(70, [0, 3], [70, 9]), draws.paged([70], next_n=2)
    q, (k, scale), *rest = plain.arguments
    # test_schema compares the inputs before and after, which torch cannot do in FP8.
    tests = ("test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic")
    for topk in (None, 4):
        for op, arguments in [
            (ops.indexer_contiguous, (q, k, scale, *rest, 0)),
            (ops.indexer_paged, (*paged.arguments, 70)),
        ]:
            torch.library.opcheck(op, (*arguments, topk is None, topk), test_utils=tests)
    ranges, indices = (plain.starts, plain.ends), plain.indexer_topk(4)
    torch.library.opcheck(ops.indexer_top_k, (plain.logits(), *ranges, None, indices, 2, 70, 1, 4))


def test_a_graph_follows_lengths_that_change_in_place(gpu, inputs):
    lengths = inputs.lengths if isinstance(inputs, Paged) else inputs.ends
    lengths.fill_(64)
    every_call(inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        logits, *selections = every_call(inputs)
        schedule = kernelcut.get_paged_mqa_logits_metadata(lengths, 64, 2)

    lengths.copy_(torch.tensor([129, 1, 0, 4096]))
    graph.replay()
    assert inputs.wrong_with_logits(logits) == []
    assert [inputs.wrong_with_indices(indices) for indices in selections] == [[], []]
    assert schedule.tolist() == [[0, 0], [3, 7], [4, 0]]


def test_a_graph_of_top_k_follows_rows_that_grow_long_and_short_again(gpu):
    starts = torch.zeros(3, dtype=torch.int32, device=gpu)
    scores = Scores(torch.randn(3, 131_072, device=gpu), starts, starts.clone())
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        indices = top_k_in_ranges(*scores, 2048)

    for ends in ([131_072, 5, 3000], [0, 70_001, 131_072], [9000, 2048, 2049]):
        scores.ends.copy_(torch.tensor(ends))
        graph.replay()
        assert torch.equal(indices, scores.top_k(2048))


def test_threads_on_their_own_streams_get_the_same_results(inputs, device):
    def on_own_stream():
        with torch.cuda.stream(None if device == "cpu" else torch.cuda.Stream()):
            return [result.cpu() for result in every_call(inputs)]

    wanted = [result.cpu() for result in every_call(inputs)]
    with ThreadPoolExecutor(3) as pool:
        for future in [pool.submit(copy_context().run, on_own_stream) for _ in range(6)]:
            assert_identical(future.result(), wanted)


@pytest.mark.filterwarnings("ignore:kernelcut")
def test_the_reference_stands_in_for_a_missing_kernel(inputs):
    wanted = every_call(inputs)
    with routed(Router(switches=replace(Switches(), disable="op=indexer", fallback=True))):
        assert_identical(every_call(inputs), wanted)
    assert _C.last_kernels() == []
