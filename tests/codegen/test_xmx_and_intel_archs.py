"""Planning the kernels on the matrix engine, and machine code for Intel's GPUs."""

import shlex

import pytest

from kernelcut.codegen import pip_command


@pytest.fixture(autouse=True)
def icpx(program):
    program("icpx", "echo 'Intel(R) oneAPI DPC++/C++ Compiler 2025.3.2 (2025.3.2.20260112)'")


@pytest.fixture
def ocloc(program):
    program("ocloc", "")


def on(plan, implementation):
    axes = ("op", "q", "kv")
    own = (kernel for kernel in plan["kernels"] if kernel["implementation"] == implementation)
    return {(*(kernel[axis] for axis in axes), kernel["head_dim"][0]) for kernel in own}


def test_xmx_is_built_only_when_asked_for_and_beside_the_plain_kernels(plan):
    select = "q=* head_dim=128,512; op=sparse; op=indexer"
    usual, opted = (plan(select, backends="sycl", fp8="on", xmx=xmx) for xmx in ("", "ON"))
    assert not on(usual, "xmx")
    assert on(opted, "sycl") == on(usual, "sycl")
    assert on(opted, "xmx") == {
        (op, q, kv, 128)
        for op in ("prefill", "decode")
        for q in ("fp16", "bf16")
        for kv in (q, "e4m3", "e5m2")
    }


def test_a_bad_xmx_is_explained(refusal):
    assert "xmx=on needs the sycl backend" in refusal(backends="cpu", xmx="on")
    assert "xmx mode" in refusal(backends="sycl", xmx="maybe")


@pytest.mark.parametrize(
    ("archs", "meant"),
    [
        ("PVC", ["pvc"]),
        ("intel_gpu_bmg_g21, 9.0, pvc", ["9.0", "bmg-g21", "pvc"]),
        ("dg2;acm_g10", ["acm-g10", "acm-g11", "acm-g12"]),
    ],
)
def test_archs_names_intel_gpus(plan, ocloc, archs, meant):
    backends = "cuda,sycl" if "9.0" in archs else "sycl"
    assert plan(backends=backends, archs=archs)["options"]["archs"] == meant


def test_units_keep_spirv_beside_their_machine_code(cli, ocloc, tmp_path):
    status, _, _ = cli("generate", out=tmp_path / "out", backends="sycl", archs="pvc;acm-g10")
    assert status == 0
    flag = "-fsycl-targets=intel_gpu_acm_g10,intel_gpu_pvc,spir64"
    assert flag in (tmp_path / "out/sources.cmake").read_text()


def test_a_bad_intel_gpu_or_no_ocloc_is_explained(refusal):
    assert "none of the Intel GPUs pvc, acm-g10" in refusal(backends="sycl", archs="pcv")
    assert "needs ocloc on PATH" in refusal(backends="sycl", archs="pvc")


def test_a_rebuild_keeps_both(plan, ocloc):
    words = shlex.split(pip_command(plan(backends="sycl", archs="pvc", xmx="on"), "q=fp16"))
    assert {"-Ckernelcut.xmx=on", "-Ckernelcut.archs=pvc"} <= set(words)
