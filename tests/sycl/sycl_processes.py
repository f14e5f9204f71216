"""Checks that need a process of their own, where torch is imported before kernelcut's extension."""

import ctypes
import io
import os
import sys
from contextlib import redirect_stdout
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import kernelcut


def decode_call(lengths=((1, 300), (2, 70)), **options):
    from kernelcut._ops.attention.verify.calls import Scenario, make_call

    return make_call(Scenario(lengths, layout=16, **options), ("bf16",) * 3, (128, 128), "cpu")


def assert_right(call, result, **sample):
    from kernelcut._ops.attention import reference

    assert not reference.compare(reference.attention(**call, **sample), *result)


def errors_and_forks(library):
    stand_ins = ctypes.CDLL(library, os.RTLD_GLOBAL)
    call = decode_call(num_splits=1)
    with kernelcut.use_backend("sycl"):
        stand_ins.fail_the_next_call()
        with pytest.raises(RuntimeError, match="SYCL error: the device was lost"):
            kernelcut.flash_attn_varlen_func(**call)
        assert_right(call, kernelcut.flash_attn_varlen_func(**call))

        if (child := os.fork()) == 0:
            with pytest.raises(RuntimeError, match="does not survive fork"):
                kernelcut.flash_attn_varlen_func(**call)
            os._exit(7)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


def without_a_device():
    from kernelcut._cli import main

    call = decode_call()
    with kernelcut.use_backend("sycl"):
        assert "intel-opencl-rt" in kernelcut.supports(q="bf16", head_dim=128).reason
        with pytest.raises(RuntimeError, match=r"no CPU device\. Install .* intel-opencl-rt"):
            kernelcut.flash_attn_varlen_func(**call)
        no_tbb = mock.patch("importlib.metadata.files", return_value=None)
        with no_tbb, pytest.raises(RuntimeError, match="pip install 'tbb"):
            kernelcut.flash_attn_varlen_func(**call)
    with redirect_stdout(io.StringIO()) as report:
        assert main(["doctor"]) == 1
    assert "intel-opencl-rt" in report.getvalue()
    assert_right(call, kernelcut.flash_attn_varlen_func(**call))


def _only_sycl_fails(*words):
    """Every way of asking says these words, no SYCL code is loaded, and the CPU backend works."""
    from kernelcut._cli import main
    from kernelcut._runtime.devices import local_implementations

    call = decode_call()
    with kernelcut.use_backend("sycl"):
        answer = kernelcut.supports(q="bf16", head_dim=128, op="decode")
        with pytest.raises(RuntimeError) as raised:
            kernelcut.flash_attn_varlen_func(**call)
    on_xpu = kernelcut.supports(q="bf16", head_dim=128, op="decode", device="xpu")
    with redirect_stdout(io.StringIO()) as report:
        assert main(["doctor"]) == 1
    assert not answer and not on_xpu
    for said in (str(raised.value), answer.reason, on_xpu.reason, report.getvalue()):
        assert all(word in said for word in words), said
    assert "sycl" not in local_implementations()
    assert "libkernelcut_sycl" not in Path("/proc/self/maps").read_text()
    assert_right(call, kernelcut.flash_attn_varlen_func(**call))


def without_the_runtime(library):
    with mock.patch("kernelcut._runtime.sycl.LIBRARY", library):
        _only_sycl_fails("libsycl.so.0", "did not load", "pip install intel-sycl-rt==")


def beside_another_runtime(theirs):
    """kernelcut comes first, which must not keep the other runtime from loading."""
    assert "sycl" in kernelcut.manifest()["options"]["backends"]
    ctypes.CDLL(theirs, os.RTLD_NOW)
    both = ("libsycl.so.8", "libsycl.so.9", theirs)
    _only_sycl_fails(*both, "this process", "DPC++ 2026 ")
    torch.version.xpu = "20260000"
    _only_sycl_fails(*both, f"torch {torch.__version__}", "DPC++ 2026.0 ")


def beside_the_same_runtime(theirs):
    ctypes.CDLL(theirs)
    torch.version.xpu = "20250101"
    _only_sycl_fails("oneAPI 2025.3", "DPC++ 2025.1 ", "no newer compiler")
    torch.version.xpu = "20250302"
    call = decode_call()
    with kernelcut.use_backend("sycl"):
        assert_right(call, kernelcut.flash_attn_varlen_func(**call))


def _pose_as_xpu(stand_ins):
    """Makes CPU tensors XPU tensors to the extension, with a queue that is torch's current one."""
    from kernelcut._runtime import sycl

    sycl.cpu_device()
    pointer, name, api = ctypes.c_void_p, b"dlpack_exchange_api", ctypes.pythonapi
    stand_ins.new_queue.restype = stand_ins.with_xpu_tensors.restype = pointer
    api.PyCapsule_GetPointer.restype, api.PyCapsule_New.restype = pointer, ctypes.py_object
    real = api.PyCapsule_GetPointer(ctypes.py_object(torch.Tensor.__dlpack_c_exchange_api__), name)
    changed = pointer(stand_ins.with_xpu_tensors(pointer(real)))
    torch.Tensor.__dlpack_c_exchange_api__ = api.PyCapsule_New(changed, name, None)

    queue = stand_ins.new_queue()
    torch.xpu.current_stream = lambda device: SimpleNamespace(sycl_queue=queue)
    return pointer(queue)


def xpu_tensors(library):
    from kernelcut import _C

    stand_ins = ctypes.CDLL(library)
    queue = _pose_as_xpu(stand_ins)
    # An XPU's allocator orders the reuse of memory on the queue, and the CPU's cannot.
    allocated, new_empty = [], torch.Tensor.new_empty
    torch.Tensor.new_empty = lambda *a, **k: allocated.append(new_empty(*a, **k)) or allocated[-1]

    call = decode_call(num_splits=3)
    stand_ins.hold(queue)
    result = kernelcut.flash_attn_varlen_func(**call)
    assert _C.last_kernels() == ["decode_sycl_bf16_bf16_bf16_d128"]
    assert allocated[-1].nbytes == _C.last_scratch_bytes() > 0
    assert call["out"][:3].isnan().all()  # the call has not waited for its kernels
    stand_ins.release_and_wait(queue)
    assert_right(call, result)

    def on_queue(function, call):
        stand_ins.hold(queue)
        result = function(**call)
        stand_ins.release_and_wait(queue)
        return result

    # The host does not read a GPU's lengths and pages, so the kernels must not trust them.
    for splits in (1, 3):
        lengths = ((1, 300), (1, 40), (1, 40), (1, 40), (2, 33), (1, 40))
        call = decode_call(lengths, num_splits=splits, causal=True, window=(20, 0))
        sound = call | {name: call[name].clone() for name in ("seqused_k", "block_table")}
        call["seqused_k"][1:3] = torch.tensor([2**31 - 1, -5])
        table = call["block_table"]
        table[0, :17] = table[3, 1] = table[4, 2] = -1  # behind the window, in it, and the last key
        table[5, 2] = len(call["k"])
        out, lse = on_queue(kernelcut.flash_attn_varlen_func, call)
        spoilt = [False, True, True, True, False, True, True]
        assert out[:7].isnan().flatten(1).all(1).tolist() == spoilt
        assert lse[:, :7].isnan().all(0).tolist() == spoilt
        assert_right(sound, (out, lse), rows=[0, 4])

    call["cu_seqlens_q"] = torch.tensor([0, 1, 2, 3, 4, 6, 2**31 - 1], dtype=torch.int32)
    assert_right(sound, on_queue(kernelcut.flash_attn_varlen_func, call), rows=[0, 4])

    if kernelcut.supports(op="sparse", device="xpu"):
        from kernelcut._ops.attention.verify.calls import Scenario, make_call

        scenario = Scenario(((2, 40), (1, 40)), (4, 1), 16, latent="view", top_k=2)
        call = make_call(scenario, ("bf16",) * 3, (576, 512), "cpu")
        call["indices"][:3] = torch.tensor([[0, 39], [3, 16], [1, 2]])
        call["block_table"][0, 1], call["seqused_k"][1] = -1, 1000
        out, _ = on_queue(kernelcut.sparse_attention, call)
        assert out[:3].isnan().flatten(1).any(1).tolist() == [False, True, True]


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
    print("done")
