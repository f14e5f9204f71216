"""A plain CMake library that gets the generator by FetchContent, and runs with no Python."""

import json
import os
import shutil
import subprocess
import sys
from functools import cache

import pytest
from installs import needs
from projects import ROOT, configure, run

from kernelcut.codegen import Inventory, load_library
from kernelcut.codegen.testing import check_dispatch

pytestmark = pytest.mark.slow

HAS_SYCL = bool(shutil.which("icpx"))


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    project = shutil.copytree(ROOT / "examples/qgemm", tmp_path_factory.mktemp("cmake") / "qgemm")
    backends = "cpu,sycl" if HAS_SYCL else "cpu"
    configure(project, "-DQGEMM_SELECT=weight=u4b8 group=-1,32", f"-DQGEMM_BACKENDS={backends}")
    run("cmake", "--build", "build", cwd=project)
    return project


def multiply(project, *words):
    """The kernels that ran and gave right products. Its PATH has no Python."""
    command = [project / "build/qgemm_check", *map(str, words)]
    environment = {**os.environ, "PATH": ""}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    if done.returncode:
        raise (ValueError if "(rule " in done.stderr else RuntimeError)(done.stderr)
    return done.stdout.splitlines()


def check(project, backend):
    """Every built kernel is picked for some shape, and is right. Gives the tiles of one point."""
    (manifest,) = multiply(project)
    built = Inventory(load_library(project / "kernels.py"), json.loads(manifest))

    @cache
    def ran(weight, group):
        return multiply(project, backend, 4 if weight == "u4b8" else 8, group)

    check_dispatch(built, backend, lambda point: ran(point.weight, point.group), chosen=["tile"])
    return [name.rpartition("_")[2] for name in ran("u4b8", 32)]


@pytest.mark.parametrize("backend", ["cpu", pytest.param("sycl", marks=needs(HAS_SYCL, "icpx"))])
def test_the_default_tile_is_built_and_right(project, backend):
    assert set(check(project, backend)) == {"8x16x32"}
    assert len(list(project.glob(f"build/generated/gemm_{backend}_*"))) == 1


def test_the_build_after_a_tuning_has_the_winners_alone(project):
    generator = project.parent / "fetched source/codegen/__main__.py"
    options = ["--select=weight=u4b8 group=32", "--backends=cpu", "--turns=2"]
    run(sys.executable, generator, "--declaration=kernels.py", "tune", *options, cwd=project)
    (entry,) = json.loads((project / "qgemm_winners.json").read_text())["winners"]
    won = {pick["use"]["tile"].replace("/", "x") for pick in entry["picks"]}
    assert not entry["dropped"] and len(won) <= 13 // 2

    run("cmake", "--build", "build", cwd=project)
    assert set(check(project, "cpu")) == won


def test_a_miss_gives_its_rule_or_a_command_that_adds_the_kernel(project):
    before = multiply(project, "cpu", 4, 32)
    with pytest.raises(ValueError, match="group is one of -1, 32, 128"):
        multiply(project, "cpu", 4, 64)
    with pytest.raises(RuntimeError, match="no kernel for weight=u8b128 group=128") as miss:
        multiply(project, "cpu", 8, 128)
    run("sh", "-c", str(miss.value).splitlines()[-1], cwd=project)
    assert set(multiply(project, "cpu", 8, 128)) == {"gemm_cpu_u8b128_128_8x16x32"}
    assert multiply(project, "cpu", 4, 32) == before
