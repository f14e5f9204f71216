"""The kernels on the matrix engine: their machine code for PVC and Arc, and their emulation."""

import json
import os
import re
import shutil
import subprocess
import sys
from itertools import product

import pytest
from installs import needs

pytestmark = [pytest.mark.slow, needs(shutil.which("ocloc"), "ocloc")]

# Each kernel takes 25 CPU-s to compile, and 40 to verify. The install has their plain ones.
VERIFIED = {
    "prefill_xmx_bf16_bf16_bf16_d128": "op=prefill q=bf16 kv=bf16 head_dim=128",
    "decode_xmx_fp16_e4m3_fp16_d128": "op=decode q=fp16 kv=e4m3 head_dim=128",
}
LARGEST = {"prefill_xmx_bf16_bf16_bf16_d256": "op=prefill q=bf16 kv=bf16 head_dim=256"}
LANES = {"PVC": 16, "DG2": 8}
LOCAL_BYTES = 64 << 10


def python(folder, *arguments, succeeds=True, **variables):
    environment = os.environ | {"KERNELCUT_CACHE": str(folder / "cache"), **variables}
    command = [sys.executable, *arguments]
    done = subprocess.run(command, env=environment, cwd=folder, capture_output=True, text=True)
    assert (done.returncode == 0) == succeeds, done.stdout + done.stderr
    return done.stdout + done.stderr * (not succeeds)


def add(folder, kernels):
    """Intel's compiler leaves its listings in the folder."""
    listings = {"IGC_ShaderDumpEnable": "1", "IGC_DumpToCustomDir": str(folder / "listings")}
    options = ["--backends=sycl", "--xmx=on", "--archs=pvc;acm-g10", "--json"]
    select = "; ".join(kernels.values())
    answer = python(folder, "-m", "kernelcut", "add", select, *options, **listings)
    assert set(json.loads(answer)["added"]) >= set(kernels)
    return folder


@pytest.fixture(scope="module")
def added(sycl, tmp_path_factory):
    return add(tmp_path_factory.mktemp("xmx"), VERIFIED)


def check_machine_code(folder, kernels):
    checked = []
    for listing in (folder / "listings").glob("*_simd*.asm"):
        code = listing.read_text()
        gpu = re.search(r"^//\.platform (PVC|DG2)", code, re.MULTILINE)[1]
        # The other widths and the emulations are empty on this GPU.
        name = re.search(rf"_\d+([a-z]+_xmx_\w+)_configELi{LANES[gpu]}ELb0E", code)
        if name is None:
            continue
        place, dtype = (name[1], gpu), "hf" if "fp16" in name[1] else "bf"
        assert re.search(rf"dpas\.8x8 \({LANES[gpu]}\|M0\).*:{dtype}\b", code), place
        assert "//.spill size" not in code, place
        sizes = dict(re.findall(r"(\w+Size) ?= (\d+)", listing.with_suffix(".cos").read_text()))
        assert 0 < int(sizes["TotalInlineLocalMemorySize"]) <= LOCAL_BYTES, place
        assert sizes["PerThreadPrivateMemorySize"] == "0", place
        checked.append(place)
    assert sorted(checked) == sorted(product(kernels, LANES))


def test_the_machine_code_has_dpas_fits_local_memory_and_does_not_spill(added):
    check_machine_code(added, VERIFIED)


def test_so_does_that_of_the_largest_tile(sycl, tmp_path):
    check_machine_code(add(tmp_path, LARGEST), LARGEST)


def test_the_emulations_agree_with_float64_and_are_timed_beside_their_peers(added):
    report = python(added, "-m", "kernelcut", "xmx", "--replays=1")
    for lanes in LANES.values():
        assert f"On an emulation of {lanes} lanes, 2 of 2 XMX kernels passed" in report
    for contender in ("kernelcut", "plain SYCL", "sdpa"):
        assert len(re.findall(rf"^ +{contender} +[0-9.,]+ us", report, re.MULTILINE)) == 2


def test_only_a_gpu_with_an_engine_is_given_them(added):
    program = """
from unittest import mock
import kernelcut

def served(device, **question):
    with kernelcut.use_backend("sycl"):
        print(*kernelcut.supports(op="prefill", q="bf16", device=device, **question).kernels)

served("cpu", head_dim=128)
served("xpu", head_dim=128)
with mock.patch("kernelcut._runtime.sycl.has_matrix_engine", return_value=True):
    served("xpu", head_dim=128)
    served("xpu", head_dim=(128, 64), q_v=True)
"""
    served = [name.split("_")[1] for name in python(added, "-c", program).split()]
    assert served == ["sycl", "sycl", "xmx", "sycl"]


def test_the_command_refuses_what_has_no_xmx_kernel(sycl, tmp_path):
    arguments = ["-m", "kernelcut", "xmx", "--select=q=bf16 head_dim=512"]
    assert "at head dims up to 256" in python(tmp_path, *arguments, succeeds=False)
