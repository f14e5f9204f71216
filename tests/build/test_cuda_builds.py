"""The CUDA kernels compile, link and import. None is run, so no GPU or driver is needed."""

import os
import re
import shutil

import pytest
import spills
from installs import needs

from kernelcut.codegen.compile.backends import cuda_toolkit
from kernelcut.codegen.compile.backends.cuda_toolkit import find_nvcc
from kernelcut.codegen.families import LIBRARY
from kernelcut.codegen.families.attention.rules import TILE_DIMS

pytestmark = pytest.mark.skipif(
    not find_nvcc() and os.environ.get("KERNELCUT_TEST_STRICT") != "1", reason="needs nvcc"
)

OLDEST_NVCC = os.environ.get("KERNELCUT_TEST_OLDEST_NVCC")

# The kernels of the benchmarked workloads.
HOPPER = "q=bf16 head_dim=64,128,192/128,256,512; q=bf16,e4m3 kv=e4m3 head_dim=128,512; "
HOPPER += "op=sparse q=bf16 kv=bf16,e4m3; op=decode q=bf16 kv=int8,nvfp4 head_dim=128; "
HOPPER += "op=indexer head_dim=128"
# With HOPPER, every dtype is in some unit.
AMPERE = "q=fp16 head_dim=128; q=e5m2 o=fp16 head_dim=96"


@pytest.fixture(scope="module")
def install(new_install):
    install = new_install()
    install.environment["CUDAFLAGS"] = "-Xptxas=-v"
    return install


def compiled_for(log):
    return set(re.findall(r"Compiling entry function '\w+' for '(\w+)'", log))


def serialised(log):
    return re.findall(r".*(?:are serialized|Potential Performance Loss).*", log)


def test_hopper_kernels_keep_their_budgets_of_spills_and_do_not_serialise(install):
    log = install.build(select=HOPPER, backends="cuda", archs="9.0")
    manifest, _ = install.probe()
    assert {kernel["implementation"] for kernel in manifest["kernels"]} == {"sm90"}
    assert compiled_for(log) == {"sm_90a"}
    assert not serialised(log)
    assert {kernel["name"] for kernel in manifest["kernels"]} <= spills.spilled(log).keys()
    assert spills.over_budget(log, "sm_90a") == {}


def test_every_tile_compiles(install):
    dims = ",".join(f"{qk}/{v}" for qk, v in TILE_DIMS)
    select = f"q=bf16 kv=bf16,e4m3 head_dim={dims}; q=e4m3 head_dim={dims}; "
    select += "op=sparse q=bf16 kv=bf16,e4m3"
    log = install.build(select=select, backends="cuda", archs="8.0;9.0")
    manifest, _ = install.probe()
    widths, ops, sparse, implementations = 3, 2, 2, 2
    # A point may have special kernels beside its general one.
    axes = ("implementation", "op", "q", "kv", "head_dim")
    points = {tuple(str(kernel[axis]) for axis in axes) for kernel in manifest["kernels"]}
    assert len(points) == (len(TILE_DIMS) * widths * ops + sparse) * implementations
    assert not serialised(log)


def test_a_cuda_build_imports_without_a_driver_and_keeps_its_symbols_to_itself(install):
    log = install.build(select=AMPERE, backends="cpu,cuda", archs="8.0")
    manifest, outcomes = install.probe("decode fp16 fp16 128")
    assert outcomes == ["decode_cpu_fp16_fp16_fp16_d128"]
    assert [kernel["implementation"] for kernel in manifest["kernels"]].count("sm80") == 4
    assert manifest["compilers"]["cuda"] == f"NVIDIA {find_nvcc().version}"
    assert compiled_for(log) == {"sm_80"}

    assert not re.search("libcuda|libtorch|libc10", install.run("ldd", install.extension))
    exported = install.run("nm", "--dynamic", "--defined-only", install.extension)
    assert "PyInit__C" in exported
    ours = re.findall(r"\w*(?:cuda|kernelcut)\w*", exported)
    assert ours == ["kernelcut_add_kernel", "kernelcut_on_miss"]


@needs(shutil.which("ccache"), "ccache")
def test_the_compiler_cache_serves_a_cuda_unit_at_another_path(install, new_install):
    options = {"select": "op=indexer head_dim=32", "backends": "cuda", "archs": "9.0"}
    install.build(**options)
    elsewhere = new_install()
    outcomes = elsewhere.folder / "outcomes"
    variables = {"CCACHE_STATSLOG": str(outcomes), "CUDAFLAGS": install.environment["CUDAFLAGS"]}
    elsewhere.build(**options, env=variables)
    lines = outcomes.read_text().splitlines()
    assert any(line.endswith(".cu") for line in lines)
    assert "cache_miss" not in lines  # a direct_cache_miss may still hit once it is preprocessed


@needs(OLDEST_NVCC, "KERNELCUT_TEST_OLDEST_NVCC, the path of an nvcc 12.4")
def test_the_oldest_nvcc_builds_a_unit_of_each_kernel(new_install):
    install = new_install()
    select = "q=bf16 head_dim=64; op=decode q=bf16 kv=e4m3 head_dim=576/512; "
    select += "op=prefill q=bf16 head_dim=512; op=sparse q=bf16 kv=bf16; op=indexer head_dim=128"
    install.build(select=select, backends="cuda", archs="8.0;9.0", env={"CUDACXX": OLDEST_NVCC})
    manifest, _ = install.probe()
    assert manifest["compilers"]["cuda"].startswith(
        "NVIDIA {}.{}.".format(*cuda_toolkit.OLDEST_NVCC)
    )
    ops = {kernel["op"] for kernel in (*manifest["kernels"], *manifest["always"])}
    assert {LIBRARY.family_of_op(op) for op in ops} == set(LIBRARY.families)
