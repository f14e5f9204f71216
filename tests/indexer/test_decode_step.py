"""Both cache writes, the indexer and sparse attention over FP8 rows, as one step."""

import torch

from kernelcut._ops.sparse.workloads.step import Step


def test_the_step_agrees_with_float64(device):
    step = Step([300, 1, 65], heads=8, index_heads=32, top_k=64, device=device)
    assert step.faults(step()) == []


def test_the_step_replays_in_one_graph_on_new_tokens(gpu):
    step = Step([5000, 1, 2049, 700], heads=64, index_heads=32, top_k=2048, device=gpu)
    step()  # loads the kernels
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = step()
    for _ in range(2):
        step.scoring.lengths.add_(1)
        step.slots.add_(1)
        for new in (step.q, step.rows, step.index_keys):
            new.normal_()
        graph.replay()
        assert step.faults(out) == []
