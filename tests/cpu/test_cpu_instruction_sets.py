"""The rest of the suite runs on the widest instruction set. These reach the narrower ones."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from kernelcut import flash_attn_varlen_func

TESTS = Path(__file__).parents[1]
NARROWER = {"AVX512": ["avx2", "baseline"], "AVX2": ["baseline"]}.get(
    torch.backends.cpu.get_cpu_capability(), []
)
KERNEL_TESTS = [
    "cpu/test_cpu_conversions.py",
    "cpu/test_cpu_scheduling.py",
    "attention/test_features.py",
    "attention/test_known_faults.py",
    "attention/test_latent.py",
    "indexer/test_indexer_logits.py",
    "merge/test_merge_values.py",
]


def rounding_residue():
    """(1 + 2^-12)^2 - (1 + 2^-11), in units of 2^-24: 1 by a fused multiply-add, and else 0."""
    q, k = torch.zeros(9, 1, 128), torch.zeros(1, 1, 128)
    q[..., 0], k[..., 0] = -1, 1 + 2**-11
    q[..., 1] = k[..., 1] = 1 + 2**-12
    starts = torch.tensor([[0, 9], [0, 1]], dtype=torch.int32)
    _, lse = flash_attn_varlen_func(
        q, k, k, 9, starts[0], 1, starts[1], softmax_scale=2.0**24, return_softmax_lse=True
    )
    return lse[0, 0].item()


def python_capped_at(isa, *arguments):
    environment = os.environ | {"_KERNELCUT_CPU_ISA": isa}
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


@pytest.mark.slow
@pytest.mark.parametrize("isa", NARROWER)
def test_the_kernels_are_right(isa):
    files = [TESTS / name for name in KERNEL_TESTS]
    run = python_capped_at(isa, "-m", "pytest", "-qx", "-pno:cacheprovider", "-k", "cpu", *files)
    assert run.returncode == 0, run.stdout + run.stderr


@pytest.mark.skipif(not NARROWER, reason="needs a processor with more than the baseline")
def test_the_cap_decides_which_instructions_run(device):
    assert rounding_residue() == 1
    assert python_capped_at("baseline", __file__).stdout == "0.0\n"
    refusal = python_capped_at("avx3", __file__).stderr
    assert "_KERNELCUT_CPU_ISA must be baseline, avx2 or avx512, got 'avx3'" in refusal


if __name__ == "__main__":
    print(rounding_residue())
