"""Every op, from several threads and streams at once."""

import contextvars
import ctypes
import mmap
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from op_samples import SAMPLES, assert_same_results, make_sample

from kernelcut import _C

THREADS = 4


def test_threads_on_streams_of_their_own_get_the_bits_of_one_thread(device, request, sample):
    name = request.node.callspec.params["sample"]
    samples = [sample, *(make_sample(name, device) for _ in range(THREADS - 1))]
    wanted = [each.results() for each in samples]
    kernels = _C.last_kernels()
    together = threading.Barrier(THREADS, timeout=60)

    def work(sample):
        stream = None if device == "cpu" else torch.Stream(device)
        with stream or nullcontext():
            together.wait()
            results = [sample.results() for _ in range(20)]
        assert _C.last_kernels() == kernels
        return results

    synchronize(device)
    with ThreadPoolExecutor(THREADS) as pool:
        futures = [pool.submit(contextvars.copy_context().run, work, each) for each in samples]
    synchronize(device)
    for future, right in zip(futures, wanted, strict=True):
        for results in future.result():
            assert_same_results(results, right)


def synchronize(device):
    if device != "cpu":
        torch.accelerator.synchronize(device)


@pytest.fixture(scope="module")
def holds_gil_at_first_read(tmp_path_factory):
    library = tmp_path_factory.mktemp("probe") / "gil_probe.so"
    source = Path(__file__).with_name("gil_probe.c")
    subprocess.run(["gcc", "-shared", "-fPIC", source, "-o", library], check=True)
    probe = ctypes.CDLL(library)

    def run(function, tensor):
        pages = torch.frombuffer(mmap.mmap(-1, tensor.nbytes), dtype=tensor.dtype)
        watched = pages.view(tensor.shape).copy_(tensor)
        probe.watch(ctypes.c_void_p(watched.data_ptr()), ctypes.c_size_t(tensor.nbytes))
        try:
            function(watched)
        finally:
            answer = probe.finish()
        return {0: False, 1: True}[answer]

    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # a worker thread never holds the GIL, whatever its caller does
    yield run
    torch.set_num_threads(threads)


def test_the_probe_sees_a_read_under_the_gil(holds_gil_at_first_read):
    assert holds_gil_at_first_read(lambda tensor: tensor.numpy().tobytes(), torch.ones(8))


@pytest.mark.parametrize("name", SAMPLES)
def test_a_kernel_runs_without_the_gil(implementation, device, name, holds_gil_at_first_read):
    if implementation != "cpu":
        pytest.skip("the probe sees only the reads of the calling thread")
    sample = make_sample(name, device)
    first, tensor = next(iter(sample.arguments.items()))

    def call(watched):
        sample.function(**sample.arguments | {first: watched})

    assert not holds_gil_at_first_read(call, tensor)
