"""``kernelcut add`` and ``remove``, and what sees their kernels."""

import json
import shutil

import pytest
from add_helpers import CALL, KERNEL, OTHER_KERNEL, OTHER_SELECTOR, SELECTOR, User
from installs import needs

from kernelcut.codegen.compile.backends.cuda_toolkit import find_nvcc

pytestmark = pytest.mark.slow

SEEN = """
import kernelcut
print(kernelcut.supports(op="decode", q="fp16", kv="e5m2", head_dim=80, device="cpu").kernels)
from kernelcut._verify.coverage import choose_kernels
selected = choose_kernels(kernelcut.manifest()["selector"])
print("decode_cpu_fp16_e5m2_fp16_d96" in [kernel.name for kernel in selected])
"""

FIRST_CALL_AFTER_A_FORK = """
import os, signal, torch, kernelcut
torch.set_num_threads(2)
q = torch.zeros(1, 8, 96, dtype=torch.float16)
kv = torch.ones(4096, 8, 96).to(torch.float8_e5m2)  # large enough for torch's threads and ours
lengths, one = torch.tensor([[0, 1], [0, 4096]], dtype=torch.int32), torch.ones(())
if os.fork() == 0:
    signal.alarm(60)
    out = kernelcut.flash_attn_varlen_func(
        q, kv, kv, 1, lengths[0], 4096, lengths[1], k_descale=one, v_descale=one
    )
    os._exit(set(out.flatten().tolist()) != {1.0})
print(os.wait()[1])
"""

# torch is told that it has two GPUs, of which the first has arch 8.0 and the second 8.9.
ON_TWO_GPUS = """
import torch, kernelcut
from kernelcut._runtime.manifest import INSTALLED
torch.cuda.is_available = lambda: True
torch.cuda.device_count = lambda: 2
torch.cuda.get_device_capability = lambda index: (8, 9 * index)
call = {"op": "decode", "q": "fp16", "kv": "e5m2", "head_dim": 96}
print([bool(kernelcut.supports(**call, device=index)) for index in (0, 1)])
print(all(INSTALLED.load(record) for record in INSTALLED.inventory.added.values()))
"""


def test_later_processes_use_an_added_kernel_with_no_compiler(user):
    assert user.probe(CALL, CXX="absent") == ([KERNEL], "")
    assert user.python("-c", SEEN)[0] == f"('{KERNEL}',)\nTrue\n"
    listing, _ = user.kernelcut("list")
    assert [line.split()[0] for line in listing.splitlines() if line.endswith("added")] == [KERNEL]
    report = json.loads(
        user.kernelcut("verify", "--select", f"{SELECTOR} backend=cpu", "--json")[0]
    )
    assert [(each["name"], each["status"]) for each in report["kernels"]] == [(KERNEL, "passed")]
    assert f"1 in {user.library.parent}" in user.kernelcut("doctor")[0]
    assert user.take_compiles() == []


def test_a_kernel_that_is_first_loaded_after_a_fork_can_use_threads(user):
    assert user.python("-c", FIRST_CALL_AFTER_A_FORK)[0] == "0\n"


def test_only_what_is_missing_is_compiled(user):
    built_in = "op=decode q=bf16 head_dim=128"
    assert user.add(f"{built_in}; {SELECTOR}; {OTHER_SELECTOR}") == [OTHER_KERNEL]
    assert user.take_compiles() == [OTHER_KERNEL]
    assert user.add(built_in, CXX="absent") == []


def test_the_build_options_that_a_shell_still_has_play_no_part(user):
    exported = {"KERNELCUT_MODEL": "absent", "KERNELCUT_CONFIG": "full", "KERNELCUT_FP8": "off"}
    assert user.add(OTHER_SELECTOR, KERNELCUT_SELECT="!op=decode", **exported) == [OTHER_KERNEL]


def test_removal_by_selector_by_name_and_of_all(user):
    user.add(OTHER_SELECTOR)
    user.kernelcut("remove", "head_dim=256")
    assert user.added() == {KERNEL}
    user.kernelcut("remove", KERNEL)
    assert not list(user.cache.glob("*/*.so"))
    assert "a rebuild removes them" in user.kernelcut("remove", "q=bf16", status=2)[1]
    assert "name what to remove" in user.kernelcut("remove", status=2)[1]

    (own,) = user.cache.iterdir()
    earlier, unrelated = user.cache / f"{'0' * 32}-{'0' * 32}", user.cache / "notes"
    earlier.mkdir()
    unrelated.mkdir()
    user.kernelcut("remove", "--others")
    assert set(user.cache.iterdir()) == {own, unrelated}
    user.kernelcut("remove", "--all")
    assert set(user.cache.iterdir()) == {unrelated}


@pytest.mark.parametrize(
    "flags",
    [{"CXXFLAGS": "-O2 -ffast-math"}, {"CXXFLAGS": "-Ofast", "LDFLAGS": "-Ofast -ffast-math"}],
    ids=str,
)
def test_fast_math_changes_neither_an_added_kernel_nor_the_process(user, flags):
    exact = user.library.read_bytes()
    user.kernelcut("remove", KERNEL)
    assert user.add(**flags) == [KERNEL]
    assert user.library.read_bytes() == exact


def test_mistakes_get_a_message_and_make_no_cache(tmp_path):
    user = User(tmp_path)
    assert "name what to add" in user.kernelcut("add", status=2)[1]
    assert "did you mean head_dim" in user.refusal("head_dims=32")
    assert "the C++ compiler absent was not found" in user.refusal(CXX="absent")
    assert not user.cache.exists()


@needs(find_nvcc(), "nvcc")
def test_a_cuda_kernel_serves_the_gpus_that_it_was_added_for(tmp_path):
    user = User(tmp_path)
    user.kernelcut("add", SELECTOR, "--backends=cuda", "--archs=8.9")
    assert "decode_sm80_fp16_e5m2_fp16_d96" in user.added()
    assert user.python("-c", ON_TWO_GPUS)[0] == "[False, True]\nTrue\n"

    old_driver = tmp_path / "nvidia-smi"
    old_driver.write_text("#!/bin/sh\necho 'CUDA Version: 11.8'\n")
    old_driver.chmod(0o755)
    doctor = "from kernelcut import _cli, codegen; "
    doctor += "codegen.compile.backends.cuda_toolkit._DRIVER_LIBRARY = 'none'; "
    doctor += "raise SystemExit(_cli.main(['doctor']))"
    report, _ = user.python("-c", doctor, status=1, PATH=str(tmp_path))
    assert "stops at CUDA 11.8: update the driver" in report


@needs(shutil.which("icpx"), "icpx")
def test_a_sycl_kernel_is_added_and_runs(tmp_path):
    user = User(tmp_path)
    name = KERNEL.replace("cpu", "sycl")
    assert name in user.add(backend="sycl")
    assert user.probe(CALL, KERNELCUT_BACKEND="sycl")[0] == [name]
