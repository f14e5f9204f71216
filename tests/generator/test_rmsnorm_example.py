"""The example is another library: it is built outside the checkout, with neither torch nor us."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples/rmsnorm"
BACKENDS = "cpu,cuda" if shutil.which("nvcc") else "cpu"
GLUE = ["pyproject.toml", "CMakeLists.txt", "csrc/binding.cpp", "rmsnorm/*.py", "rmsnorm/*.j2"]

MISS = """
import numpy as np, rmsnorm
x = np.ones((1, 100), np.float32)
try:
    print(rmsnorm.rms_norm(x, x[0], np.zeros(100, np.uint8)))
except RuntimeError as error:
    print(error)
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Runs a command beside a copy of the example, in a venv where that copy is installed."""
    folder = tmp_path_factory.mktemp("elsewhere")
    shutil.copytree(EXAMPLE, folder / "project")
    subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)
    environment = {
        **{name: value for name, value in os.environ.items() if name != "PYTHONPATH"},
        "PATH": os.pathsep.join([str(folder / "venv/bin"), os.environ["PATH"]]),
        "PIP_FIND_LINKS": str(folder / "wheels"),
    }

    def run(*command):
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, (done.stdout + done.stderr)[-6000:]
        return done.stdout

    run("pip", "wheel", "--no-deps", "--wheel-dir=wheels", ROOT / "codegen")
    select = "dtype=* fp8=* width=768,1000; width=5120; !dtype=float32 fp8=e5m2"
    options = {"select": select, "backends": BACKENDS, "archs": "9.0"}
    settings = [f"--config-settings=rmsnorm.{name}={value}" for name, value in options.items()]
    run("pip", "install", "./project", *settings)
    run("pip", "install", "numpy", "pytest")
    return run


def test_its_glue_is_under_100_lines():
    files = [path for pattern in GLUE for path in EXAMPLE.glob(pattern)]
    assert len(files) == 6
    assert sum(len(path.read_text().splitlines()) for path in files) < 100


def test_it_needs_neither_torch_nor_kernelcut(run):
    installed = {package["name"] for package in json.loads(run("pip", "list", "--format=json"))}
    assert "kernelcut-codegen" in installed and not installed & {"torch", "kernelcut"}


def test_its_own_tests_pass(run):
    assert "2 passed" in run("pytest", "--import-mode=importlib", "project/test_rmsnorm.py")


def test_plan_shows_what_was_built(run):
    manifest = json.loads(run("python", "-c", "import rmsnorm; print(rmsnorm.manifest_json())"))
    options = [f"--select={manifest['options']['select']}", f"--backends={BACKENDS}", "--archs=9.0"]
    generator = ["python", "-m", "kernelcut_codegen", "--declaration=project/rmsnorm/family.py"]
    plan = json.loads(run(*generator, "plan", "--json", *options))
    assert plan["kernels"] == manifest["kernels"]
    assert {kernel["name"] for kernel in plan["kernels"] if kernel["backend"] == "cpu"} == {
        "norm_cpu_float16_e4m3_1024",
        "norm_cpu_float16_e5m2_1024",
        "norm_cpu_float32_e4m3_1024",
        "norm_cpu_float16_e4m3_5120",
    }
    assert {rule["rule"] for rule in plan["pruned"]} == {"tile", "excluded"}


def test_the_command_in_a_miss_adds_the_kernel(run):
    message = run("python", "-c", MISS)
    assert "no kernel for dtype=float32 fp8=e4m3 width=100 on the cpu backend" in message
    run(*shlex.split(message.splitlines()[-1]))
    assert run("python", "-c", MISS).strip() == "norm_cpu_float32_e4m3_1024"
    assert "2 passed" in run("pytest", "--import-mode=importlib", "project/test_rmsnorm.py")
