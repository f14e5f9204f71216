"""What ptxas makes of single units, for archs and kernels that no other build of the tests has."""

import importlib.util
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import spills
from installs import ROOT, needs

from kernelcut.codegen.compile.backends.cuda_toolkit import find_nvcc
from kernelcut.codegen.families.capabilities import CAPABILITIES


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


def compile_unit(folder, select, arch, machine, edit=str):
    """Gives the cubin of the one unit that is selected, and ptxas's report."""
    options = [f"--select={select}", "--backends=cuda", f"--archs={arch}"]
    run(sys.executable, "-m", "codegen", "generate", f"--out={folder}", *options)
    cubin = folder / "unit.cubin"
    flags = ["-std=c++17", "-O3", "-DNDEBUG", "--expt-relaxed-constexpr", "-Xptxas=-v", "-cubin"]
    includes = [f"-I{ROOT / 'csrc'}", f"-I{folder}"]
    (unit,) = set(folder.glob("*.cu")) - set(folder.glob("builtin_*.cu"))
    unit.write_text(edit(unit.read_text()))
    return cubin, run(find_nvcc().path, *flags, *includes, f"-arch={machine}", unit, "-o", cubin)


# What a block may have, from the CUDA programming guide.
SHARED_KB = {"sm_80": 163, "sm_86": 99, "sm_89": 99, "sm_100": 227, "sm_120": 99}
BENCHMARKED = (
    "q=bf16 head_dim=128",
    "q=bf16 head_dim=512",
    "op=decode q=bf16 kv=e4m3 head_dim=128",
)


@pytest.mark.parametrize("machine", SHARED_KB)
def test_the_sm80_kernels_fit_each_arch(tmp_path, machine):
    arch = str(int(machine.removeprefix("sm_")) / 10)
    reports = []
    for index, select in enumerate(BENCHMARKED):
        reports.append(compile_unit(tmp_path / str(index), select, arch, machine)[1])
    assert spills.over_budget("".join(reports), machine) == {}
    # Each kernel asserts that its shared memory is within this, as it compiles.
    assert CAPABILITIES["sm80"].most_shared_bytes <= SHARED_KB[machine] * 1024


@pytest.mark.parametrize("op", ["prefill", "decode"])
def test_a_tile_that_does_not_fit_shared_memory_fails_to_compile(tmp_path, op):
    def shrink(source):
        return re.sub(r"kMostSharedBytes = \d+", "kMostSharedBytes = 16384", source)

    with pytest.raises(AssertionError, match="static assertion failed"):
        compile_unit(tmp_path, f"op={op} q=bf16 head_dim=128", "12.0", "sm_120", shrink)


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
