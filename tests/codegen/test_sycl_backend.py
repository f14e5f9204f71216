"""Planning and generating with and without a SYCL compiler."""

import shlex

import pytest

from kernelcut.codegen import pip_command


@pytest.fixture
def icpx(program):
    program("icpx", "echo 'Intel(R) oneAPI DPC++/C++ Compiler 2025.3.2 (2025.3.2.20260112)'")


def points(plan, backend):
    axes = ("op", "q", "kv", "o", "head_dim")
    return [[k[axis] for axis in axes] for k in plan["kernels"] if k["backend"] == backend]


def test_one_selection_gives_the_same_kernels_as_on_cuda(plan, icpx):
    both = plan("q=* head_dim=64,192/128,256", backends="cuda,sycl", archs="8.0", fp8="on")
    assert points(both, "sycl") == points(both, "cuda")
    assert len(points(both, "sycl")) == 10 * 3 * 2


def test_the_estimate_covers_sycl(plan, icpx):
    costs = [
        plan(select, backends=backends)["estimate"]["cpu_seconds"]
        for select, backends in [("q=bf16", "cpu"), ("q=bf16", "cpu,sycl"), ("", "cpu,sycl")]
    ]
    assert costs[0] + 2 < costs[1] < costs[2] - 2  # more units each


def test_every_op_is_built_as_on_cuda(plan, icpx):
    select = "q=bf16 head_dim=512; op=prefill,decode,sparse q=bf16 head_dim=576/512; op=indexer"
    both = plan(select, backends="cuda,sycl", archs="8.0", fp8="on")
    assert points(both, "sycl") == points(both, "cuda")
    assert {op for op, *_ in points(both, "sycl")} == {"prefill", "decode", "sparse", "indexer"}


def test_a_compiler_that_is_found_is_used(plan, icpx):
    assert plan()["options"]["backends"] == ["cpu", "cuda", "sycl"]


@pytest.mark.parametrize(("backends", "needed"), [("", True), ("sycl", True), ("cpu,cuda", False)])
def test_only_a_build_with_sycl_depends_on_tbb(
    build_hooks, icpx, monkeypatch, tmp_path, backends, needed
):
    monkeypatch.setattr(build_hooks, "_flags", {})
    monkeypatch.setattr(build_hooks.build, "build_wheel", lambda *_: None)
    build_hooks.build_wheel(tmp_path, {"kernelcut.backends": backends})
    assert build_hooks.dynamic_metadata({}, {})["dependencies"] == ["tbb>=2022.3"] * needed


def test_a_missing_or_foreign_compiler_is_explained(cli, refusal, program, tmp_path):
    status, _, error = cli("generate", backends="cpu,sycl", out=tmp_path / "out")
    assert status == 2 and "dpcpp_linux-64" in error
    program("icpx", "echo something else")
    assert "does not answer --version as Intel's DPC++" in refusal(backends="cpu,sycl")


def test_a_build_without_sycl_has_no_trace_of_it(cli, tmp_path):
    status, out, err = cli("generate", out=tmp_path / "out")
    assert status == 0
    assert "sycl" not in (out + err).replace(str(tmp_path), "").lower()
    assert not list((tmp_path / "out").glob("*sycl*"))
    assert "generated_sycl" not in (tmp_path / "out" / "sources.cmake").read_text()


@pytest.mark.parametrize(("built", "adds_tbb"), [("cpu", True), ("cpu,sycl", False)])
def test_the_command_that_adds_sycl_brings_its_dependency(plan, icpx, built, adds_tbb):
    words = shlex.split(pip_command(plan(backends=built), "q=bf16", "sycl"))
    assert ("tbb>=2022.3" in words) == adds_tbb
