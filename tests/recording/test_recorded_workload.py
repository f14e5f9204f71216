"""A workload runs on whatever is installed, and its recording plans exactly what it used."""

import json
import os
import subprocess
import sys

from kernelcut._cli import main

WORKLOAD = """
import os, torch, kernelcut

def attend(dtype, head_dim, queries, page):
    q = torch.zeros(queries, 2, head_dim, dtype=dtype)
    k = torch.ones(*([1, page] if page else [32]), 2, head_dim, dtype=dtype)
    ints = lambda *values: torch.tensor(values, dtype=torch.int32)
    keys = {"seqused_k": ints(page), "block_table": ints([0])} if page else {
        "cu_seqlens_k": ints(0, 32)
    }
    out = kernelcut.flash_attn_varlen_func(q, k, k, queries, ints(0, queries), 32, **keys)
    assert torch.allclose(out, torch.ones_like(out))

for _ in range(2):
    attend(torch.bfloat16, 128, 1, 32)
    os.chdir("..")
    attend(torch.float32, 200, 20, None)
"""
USED = [("prefill", "fp32", 200, None), ("decode", "bf16", 128, 32)]


def test_a_recording_plans_what_was_used(tmp_path, capsys):
    folder = tmp_path / "run" / "here"
    folder.mkdir(parents=True)
    # The fp32 call is a miss on any install.
    switches = {"KERNELCUT_RECORD": "kernels.toml", "KERNELCUT_DISABLE": "q=fp32"}
    command = [sys.executable, "-W", "always", "-c", WORKLOAD]
    workload = subprocess.run(
        command, cwd=folder, env=os.environ | switches, capture_output=True, text=True
    )
    assert workload.returncode == 0, workload.stderr
    warnings = [line for line in workload.stderr.splitlines() if "slow reference" in line]
    assert sum("q=fp32" in line for line in warnings) == 1

    assert main(["plan", "--json", "--config", str(folder / "kernels.toml")]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert [(p["op"], p["q"], p["head_dim"][0], p["page"]) for p in plan["requested"]] == USED
    assert len(plan["kernels"]) == len(USED)
