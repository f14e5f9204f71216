"""The benchmark's MLA workloads, shrunk to run anywhere."""

from dataclasses import replace

import pytest
import torch

from kernelcut._bench.suites import workloads


def test_the_cache_is_counted_once():
    assert workloads()["M2"].work == 64 * 4096 * 576 * 2
    assert workloads()["S1"].work == 2 * 64 * 128 * 2048 * (576 + 512)


def test_indices_are_distinct_and_causal():
    small = replace(workloads()["S2"], queries=(3,), keys=(10,), top_k=8, device="cpu")
    indices = small.indices()
    assert indices[0].tolist() == list(range(8))
    assert (indices.diff() > 0).all()
    assert (indices[:, -1] <= torch.tensor([7, 8, 9])).all()


def test_a_sparse_workload_asks_for_the_sparse_kernel():
    missing = replace(workloads()["S1"], q="e4m3", kv="e4m3", device="cpu").not_built()
    assert "sparse attention takes no FP8 query" in missing.reason


@pytest.mark.parametrize(("name", "changes"), [("M1", {}), ("S1", {"top_k": 20})])
def test_a_trial_tells_right_from_wrong(device, name, changes):
    sizes = {"queries": (1, 2), "keys": (70, 30), "heads": 2}
    trial = replace(workloads()[name], device=device, **sizes, **changes).prepare()
    out = trial.ours.call()
    assert trial.our_fault(out) is None
    assert trial.our_fault(out.roll(1, 0)) is not None
