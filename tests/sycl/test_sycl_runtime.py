"""What is particular to SYCL at run time. Its kernels are tested through the `device` fixture."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from sycl_processes import assert_right, decode_call

import kernelcut
from kernelcut import _C
from kernelcut._bench import suites
from kernelcut._bench.measure import measure
from kernelcut._runtime.devices import local_implementations
from kernelcut._runtime.sycl import LIBRARY


def test_the_other_tests_run_on_sycl(sycl):
    assert "sycl" in local_implementations()


def test_cpu_tensors_go_to_sycl_only_when_asked(sycl):
    call = decode_call()
    with kernelcut.use_backend("sycl"):
        assert_right(call, kernelcut.flash_attn_varlen_func(**call))
        assert _C.last_kernels() == ["decode_sycl_bf16_bf16_bf16_d128"]
    assert "sycl" not in str(kernelcut.supports(q="bf16", head_dim=128, device="cpu").kernels)
    assert "sycl" in str(kernelcut.supports(q="bf16", head_dim=128, device="xpu").kernels)


def test_what_sycl_lacks_is_refused_by_a_named_rule(sycl):
    with kernelcut.use_backend("sycl"):
        answer = kernelcut.supports(q="fp32", head_dim=128)
    assert not answer and answer.select is None
    assert "rule fp32-cpu-only" in answer.reason


def test_threads_share_the_cpu_device(sycl):
    def attend(call):
        with kernelcut.use_backend("sycl"):
            return [kernelcut.flash_attn_varlen_func(**call | {"out": None}) for _ in range(20)]

    calls = [decode_call(((1, 100 + 90 * i),), num_splits=i) for i in range(4)]
    with ThreadPoolExecutor(len(calls)) as pool:
        for call, results in zip(calls, pool.map(attend, calls), strict=True):
            assert_right(call | {"out": None}, results[0])
            assert all(torch.equal(out[0], results[0][0][0]) for out, _ in results)


def test_asynchronous_errors_and_forks_raise(new_process, stand_ins):
    new_process("errors_and_forks", stand_ins)


def test_xpu_tensors_run_on_torchs_queue_and_stay_in_bounds(new_process, stand_ins):
    new_process("xpu_tensors", stand_ins)


def test_a_missing_device_is_explained(new_process):
    new_process("without_a_device", ONEAPI_DEVICE_SELECTOR="!*:*")


def test_a_missing_runtime_stops_only_sycl(new_process, tmp_path):
    built = Path(_C.__file__).with_name(LIBRARY)
    (tmp_path / LIBRARY).write_bytes(built.read_bytes().replace(b"libsycl.so.8", b"libsycl.so.0"))
    new_process("without_the_runtime", tmp_path / LIBRARY)


@pytest.mark.slow
def test_another_runtime_stops_only_sycl(new_process, newer_runtime):
    new_process("beside_another_runtime", newer_runtime)


def test_torchs_runtime_serves_unless_it_is_older(new_process, icpx):
    new_process("beside_the_same_runtime", icpx.parents[1] / "lib/libsycl.so.8")


@pytest.mark.parametrize("name", ["Y1", "Y2"])
def test_the_benchmark_times_sycl_beside_sdpa(sycl, name):
    whole = suites.workloads()[name]
    small = replace(whole, queries=(min(whole.queries[0], 64),), keys=(64,))
    result = measure(small, ["sdpa"], replays=1)
    assert (result.reason, [peer.name for peer in result.peers]) == (None, ["sdpa"])
    assert _C.last_kernels() and all("_sycl_" in kernel for kernel in _C.last_kernels())
