"""A build that knows only a model's config runs that model's sparse attention."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from installs import Install

HERE = Path(__file__).parent
CONFIG = HERE / "glm5_shaped.json"


@pytest.mark.slow
def test_a_glm5_build_runs_indexer_top_k_and_sparse_mla_as_float64_does(tmp_path):
    on_gpu = torch.cuda.is_available() and shutil.which("nvcc") is not None
    install = Install(tmp_path)
    install.build(model=CONFIG, backends="cuda" if on_gpu else "cpu")

    log = install.run(install.python, HERE / "sparse_layer.py", CONFIG)
    report = json.loads(log.splitlines()[-1])
    assert {run.split()[1] for run in report} == {"prefill", "decode", "step"}
    assert not any(report.values()), report
