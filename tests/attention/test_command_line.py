"""The command line, and the package as an installed whole."""

import functools
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import kernelcut
from kernelcut._cli import main, verify
from kernelcut._runtime.devices import local_implementations

KERNELS = [*kernelcut.manifest()["always"], *kernelcut.manifest()["kernels"]]
RUNNABLE = next(
    k
    for k in reversed(KERNELS)
    if k["implementation"] in local_implementations()
    and k["op"] in ("prefill", "decode")
    and k["head_dim"][0] <= 256
)
# The name of a d192 kernel is also the start of d192v128's.
ONLY_ONE = [
    "--kernel",
    RUNNABLE["name"],
    "--select",
    "head_dim={}/{}".format(*RUNNABLE["head_dim"]),
]


def verified(capsys, *words):
    status = main(["verify", "--json", *words])
    return status, json.loads(capsys.readouterr().out)


def test_list(capsys):
    assert main(["list", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == kernelcut.manifest()
    assert main(["list"]) == 0
    assert {kernel["name"] for kernel in KERNELS} <= set(capsys.readouterr().out.split())


def test_import_plan_and_list_never_load_torch():
    script = (
        "import sys, kernelcut; from kernelcut._cli import main\n"
        "kernelcut.flash_attn_varlen_func, kernelcut.manifest()\n"
        "sys.exit(main(['plan', '--backends=cpu']) or main(['list']) or 'torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    "words",
    [
        ["plan", "--select", "q=bf17"],
        ["verify", "--select", "head=64"],
        ["verify", "--kernel", "nothing"],
    ],
    ids=" ".join,
)
def test_a_mistake_gets_one_line(capsys, words):
    assert main(words) == 2
    (line,) = capsys.readouterr().err.splitlines()[-1:]
    assert line.startswith("error: ")


def test_verify_passes(capsys):
    status, report = verified(capsys, *ONLY_ONE)
    assert (status, report["ok"]) == (0, True)
    assert [(k["name"], k["status"]) for k in report["kernels"]] == [(RUNNABLE["name"], "passed")]


def test_verify_reports_each_wrong_result_and_goes_on(capsys, monkeypatch):
    right = kernelcut.flash_attn_varlen_func
    wrong = functools.wraps(right)(lambda **call: right(**call | {"window_size": None}))
    monkeypatch.setattr(kernelcut, "flash_attn_varlen_func", wrong)
    status, report = verified(capsys, *ONLY_ONE)
    assert (status, report["ok"]) == (1, False)
    problems = report["kernels"][0]["problems"]
    assert {"window", "band", "every feature"} <= {problem.split(" (")[0] for problem in problems}
    assert all("window=" in problem for problem in problems)
    assert "out[sequence" in problems[0] and "are wrong" in problems[0]


def test_verify_never_passes_what_it_cannot_run(capsys, monkeypatch):
    monkeypatch.setattr(verify, "local_implementations", dict)
    status, report = verified(capsys)
    assert (status, report["ok"]) == (1, False)
    assert [kernel["status"] for kernel in report["kernels"]] == ["not run"] * len(KERNELS)


def test_read_only_install(tmp_path):
    site, home = tmp_path / "site", tmp_path / "home"
    shutil.copytree(Path(kernelcut.__file__).parent, site / "kernelcut")
    home.mkdir()
    before = set(tmp_path.rglob("*"))
    environment = os.environ | {
        "HOME": str(home),
        "PYTHONPATH": os.pathsep.join([str(site), *filter(None, sys.path)]),
        # Modes do not stop root, so the test also looks for new files. These two would add some.
        "PYTHONDONTWRITEBYTECODE": "1",
        "CUDA_CACHE_DISABLE": "1",
    }
    subprocess.run(["chmod", "-R", "a-w", site, home], check=True)
    try:
        command = [sys.executable, "-m", "kernelcut", "verify", *ONLY_ONE]
        subprocess.run(command, env=environment, cwd=home, check=True)
    finally:
        subprocess.run(["chmod", "-R", "u+w", site, home], check=True)
    assert {path for path in tmp_path.rglob("*") if ".nv" not in path.parts} == before
