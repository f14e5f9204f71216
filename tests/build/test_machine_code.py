"""What ptxas makes of single units, for archs and kernels that no other build of the tests has."""

import importlib.util
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from installs import ROOT, needs

from kernelcut.codegen.compile.backends.cuda_toolkit import find_nvcc


def find_nvdisasm():
    """In the toolkit, or from the package nvidia-cuda-nvdisasm."""
    spec = importlib.util.find_spec("nvidia")
    folders = spec.submodule_search_locations if spec else []
    packaged = (path for folder in folders for path in Path(folder).glob("*/bin/nvdisasm"))
    return shutil.which("nvdisasm") or next(packaged, None)


NVDISASM = find_nvdisasm()
pytestmark = needs(find_nvcc(), "nvcc")


def run(*command):
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout + done.stderr


def compile_unit(folder, select, arch, machine):
    """Gives the cubin of the one unit that is selected, and ptxas's report."""
    options = [f"--select={select}", "--backends=cuda", f"--archs={arch}"]
    run(sys.executable, "-m", "codegen", "generate", f"--out={folder}", *options)
    cubin = folder / "unit.cubin"
    flags = ["-std=c++17", "-O3", "-DNDEBUG", "--expt-relaxed-constexpr", "-Xptxas=-v", "-cubin"]
    includes = [f"-I{ROOT / 'csrc'}", f"-I{folder}"]
    (unit,) = set(folder.glob("*.cu")) - set(folder.glob("builtin_*.cu"))
    return cubin, run(find_nvcc().path, *flags, *includes, f"-arch={machine}", unit, "-o", cubin)


def test_hopper_prefill_over_an_fp8_cache_does_not_spill(tmp_path):
    _, report = compile_unit(tmp_path, "op=prefill q=bf16 kv=e4m3 head_dim=128", "9.0", "sm_90a")
    spilled = r"properties for (\w+)\n.* (\d+) bytes spill stores, (\d+) bytes spill loads"
    # The general form serves masks, soft caps and ALiBi, and is not held to this.
    plain = [found for found in re.findall(spilled, report) if "General" not in found[0]]
    assert any("prefill_kernel" in name for name, _, _ in plain)
    assert [name for name, stores, loads in plain if int(stores) or int(loads)] == []


@needs(NVDISASM, "nvdisasm")
@pytest.mark.parametrize(
    "select",
    [
        "op=decode q=bf16 head_dim=128",
        "op=decode q=bf16 head_dim=576/512",
        "op=indexer head_dim=128",
    ],
    ids=["decode", "wide decode", "indexer"],
)
def test_ptxas_compiles_copies_with_a_cache_hint_rightly_for_blackwell(tmp_path, select):
    """A descriptor is an even pair of registers. See copy_16_rows in cuda/common/tile.cuh."""
    cubin, _ = compile_unit(tmp_path, select, "12.0", "sm_120")
    registers = set(re.findall(r"LDGSTS.*desc\[UR(\d+)\]", run(NVDISASM, cubin)))
    assert registers and [each for each in registers if int(each) % 2] == []
