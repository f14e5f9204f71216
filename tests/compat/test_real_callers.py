"""diffusers and transformers take the drop-ins for FlashAttention-2 and FlashAttention-3."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import kernelcut

BACKENDS = [
    *(f"diffusers {name}" for name in ("flash", "flash_varlen", "_flash_3", "_flash_varlen_3")),
    *(f"ModernBERT {name}" for name in ("flash_attention_2", "flash_attention_3", "kernelcut")),
]


@pytest.fixture(scope="module")
def outcomes():
    on_gpu = torch.cuda.is_available() and kernelcut.supports(q="bf16", head_dim=64, device="cuda")
    program = [sys.executable, Path(__file__).with_name("real_callers.py")]
    printed = subprocess.check_output([*program, "cuda" if on_gpu else "cpu"], text=True)
    return json.loads(printed.splitlines()[-1])


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_tiny_model_is_as_exact_as_on_its_own_attention(outcomes, backend):
    outcome = outcomes[backend]
    assert outcome["kernels"][0].startswith("prefill_")
    assert outcome["error"] <= 2 * outcome["own error"]
