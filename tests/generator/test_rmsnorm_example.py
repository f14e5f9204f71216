"""The example is another library: it is built outside the checkout, with neither torch nor us."""

import json
import shlex

import pytest
from projects import BACKENDS, Project

pytestmark = pytest.mark.slow

GENERATOR = ["python", "-m", "kernelcut_codegen", "--declaration=project/rmsnorm/family.py"]

MISS = """
import numpy as np, rmsnorm
x = np.ones((1, 2000), np.float32)
try:
    print(rmsnorm.rms_norm(x, x[0], np.zeros(2000, np.uint8)))
except RuntimeError as error:
    print(error)
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    run = Project("rmsnorm", tmp_path_factory.mktemp("elsewhere")).run
    select = "dtype=* fp8=* width=768,1000; width=5120; !dtype=float32 fp8=e5m2"
    options = {"select": select, "backends": BACKENDS, "archs": "9.0"}
    settings = [f"--config-settings=rmsnorm.{name}={value}" for name, value in options.items()]
    settings.append("--config-settings=build-dir=../build")
    run("env", "CCACHE_DISABLE=1", "pip", "install", "./project", *settings)
    run("pip", "install", "numpy", "pytest")
    return run


def test_it_needs_neither_torch_nor_kernelcut(run):
    installed = {package["name"] for package in json.loads(run("pip", "list", "--format=json"))}
    assert "kernelcut-codegen" in installed and not installed & {"torch", "kernelcut"}


def test_its_own_tests_pass(run):
    assert "2 passed" in run("pytest", "--import-mode=importlib", "project/test_rmsnorm.py")


def test_plan_shows_what_was_built(run):
    manifest = json.loads(run("python", "-c", "import rmsnorm; print(rmsnorm.manifest_json())"))
    options = [f"--select={manifest['options']['select']}", f"--backends={BACKENDS}", "--archs=9.0"]
    plan = json.loads(run(*GENERATOR, "plan", "--json", *options))
    assert plan["kernels"] == manifest["kernels"]
    assert {kernel["name"] for kernel in plan["kernels"] if kernel["backend"] == "cpu"} == {
        "norm_cpu_float16_e4m3_1024",
        "norm_cpu_float16_e5m2_1024",
        "norm_cpu_float32_e4m3_1024",
        "norm_cpu_float16_e4m3_5120",
    }
    assert {rule["rule"] for rule in plan["pruned"]} == {"tile", "excluded"}


def test_a_width_between_the_selected_ones_is_served_and_recorded(run):
    call = MISS.replace("2000", "4100").replace("float32", "float16")
    assert (
        run("env", "RMSNORM_RECORD=used.toml", "python", "-c", call).strip()
        == "norm_cpu_float16_e4m3_5120"
    )
    plan = json.loads(run(*GENERATOR, "plan", "--json", "--config=used.toml"))
    assert [kernel["name"] for kernel in plan["kernels"]] == ["norm_cpu_float16_e4m3_5120"]


def test_its_build_was_measured_and_the_record_gives_the_estimate(run):
    run(*GENERATOR, "costs", "build", "--out=new.json")
    units = json.loads(run("cat", "new.json"))["units"]
    assert 0 < units["norm_cpu_float16_e4m3_1024.cpp"]["cpu_seconds"] < 10
    if "cuda" in BACKENDS:
        assert units["norm_cuda_float16_e4m3_1024.cu"]["registers"] > 0


def test_a_kernel_is_added_with_no_pip_and_the_tables_see_it(run):
    own = ["env", "RMSNORM_CACHE=added"]
    _, add, *_ = run(*own, "python", "-c", MISS).splitlines()
    run(*own, *shlex.split(add))
    assert run(*own, "python", "-c", MISS).strip() == "norm_cpu_float32_e4m3_2048"
    assert "2 passed" in run(*own, "pytest", "--import-mode=importlib", "project/test_rmsnorm.py")
    assert "float32_e4m3_2048" in run(
        *own, *GENERATOR[:3], "--library=rmsnorm", "remove", "fp8=e4m3"
    )
    assert "no kernel" in run(*own, "python", "-c", MISS)
    compiled = run(*own, "RMSNORM_FALLBACK=build", "python", "-c", MISS)
    assert compiled.strip() == "norm_cpu_float32_e4m3_2048"


def test_the_command_in_a_miss_adds_the_kernel(run):
    message = run("python", "-c", MISS)
    assert "no kernel for dtype=float32 fp8=e4m3 width=2000 on the cpu backend" in message
    run("env", "-u", "PIP_FIND_LINKS", *shlex.split(message.splitlines()[-1]))
    assert run("python", "-c", MISS).strip() == "norm_cpu_float32_e4m3_2048"
    assert "2 passed" in run("pytest", "--import-mode=importlib", "project/test_rmsnorm.py")
