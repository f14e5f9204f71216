"""A miss: its error, and ``KERNELCUT_FALLBACK=build``."""

import pytest
from add_helpers import HERE, KERNEL, OTHER_KERNEL

pytestmark = pytest.mark.slow

PRELUDE = f"""
import os, subprocess, sys, torch, kernelcut
sys.path.insert(0, {str(HERE.parent / "build")!r})
from probe import outcome
def call():
    return outcome("decode", "fp16", "e5m2", 256)
def supported():
    return kernelcut.supports(op="decode", q="fp16", kv="e5m2", head_dim=256, device="cpu")
"""
BOTH_OPS = [OTHER_KERNEL, OTHER_KERNEL.replace("decode", "prefill")]


def lines(user, script, **variables):
    out, err = user.python("-c", PRELUDE + script, **variables)
    return out.splitlines(), err.splitlines()


def test_a_miss_leads_with_a_command_that_serves_even_the_process_that_missed(user):
    script = """
command = call().splitlines()[1]
print(command, bool(supported()))
subprocess.run(command, shell=True, check=True, capture_output=True)
print(call())
"""
    (command, outcome), _ = lines(user, script)
    assert "kernelcut add 'op=prefill,decode q=fp16" in command and command.endswith("False")
    assert outcome == OTHER_KERNEL


def test_threads_that_miss_at_once_compile_once_with_one_line_and_go_on(user):
    script = """
from concurrent.futures import ThreadPoolExecutor
print(bool(supported()), supported().kernels)
print(*set(ThreadPoolExecutor(4).map(lambda _: call(), range(4))))
"""
    out, (line,) = lines(user, script, KERNELCUT_FALLBACK="build")
    assert out == ["True ()", OTHER_KERNEL]
    assert line.startswith("kernelcut: compiling") and OTHER_KERNEL in line
    assert user.take_compiles() == BOTH_OPS


def test_with_no_idle_core_a_miss_waits_for_its_own_kernel_alone(user):
    out, _ = lines(user, "print(call())", KERNELCUT_FALLBACK="build", MAX_JOBS="1")
    assert out == user.take_compiles() == [OTHER_KERNEL]


def test_with_no_compiler_or_in_a_capture_the_miss_says_why(user):
    script = """
print(bool(supported()), call().splitlines()[0])
from kernelcut._runtime.manifest import INSTALLED
torch.cuda.is_initialized = torch.cuda.is_current_stream_capturing = lambda: True
try:
    miss = INSTALLED.inventory.not_built("no kernel", "q=fp16 kv=e5m2 head_dim=256", "cuda")
    INSTALLED.build_for(miss)
except kernelcut.KernelNotBuiltError as error:
    print(str(error).splitlines()[0])
"""
    (no_compiler, capturing), err = lines(user, script, KERNELCUT_FALLBACK="build", CXX="absent")
    assert no_compiler.startswith("False") and "compiler absent was not found" in no_compiler
    assert "a graph is being captured" in capturing
    assert err == []


def test_a_loaded_kernel_outlives_its_removal(user):
    script = """
print(outcome("decode", "fp16", "e5m2", 96))
subprocess.run([sys.executable, "-m", "kernelcut", "remove", "--all"], capture_output=True)
print(call().splitlines()[0])
print(outcome("decode", "fp16", "e5m2", 80))
"""
    (first, miss, again), _ = lines(user, script)
    assert first == again == KERNEL and "has no kernel" in miss


def test_verify_passes_while_another_process_adds_kernels(user):
    script = """
from kernelcut import _cli
from kernelcut._cli import verify
def add_and_check(*arguments, check=verify.check_misses):
    command = ["add", "op=decode q=fp32 head_dim=256", "--backends=cpu"]
    subprocess.run([sys.executable, "-m", "kernelcut", *command], check=True)
    return check(*arguments)
verify.check_misses = add_and_check
print(_cli.main(["verify", "--kernel=merge_cpu"]))
"""
    assert lines(user, script)[0][-1] == "0"
    assert len(user.added()) == 2


def test_a_kernel_that_is_turned_off_stays_off_once_it_is_added(user):
    variables = {"KERNELCUT_FALLBACK": "build", "KERNELCUT_DISABLE": "op=decode"}
    (outcome,), _ = lines(user, "print(call())", **variables)
    assert "KERNELCUT_DISABLE turns it off" in outcome
