"""A setuptools library, built from outside the checkout through the public names."""

import json
import re
import shutil
import sys

import pytest
from installs import needs
from projects import BACKENDS, ROOT, Project, run

pytestmark = pytest.mark.slow

SELECT = "width=256; op=forward width=16384 log=false"
CALL = """
import numpy as np, softmax
x = np.zeros((1, 200), np.float32)
print(softmax.forward(x, x), x.sum().round(3))
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    project = Project("softmax", tmp_path_factory.mktemp("elsewhere"))
    project.environment["CXXFLAGS"] = "-O0"  # for the binding, which would take longest
    options = [f"SOFTMAX_SELECT={SELECT}", f"SOFTMAX_BACKENDS={BACKENDS}", "SOFTMAX_ARCHS=7.5;8.6"]
    project.run("env", *options, "pip", "install", "./project", "numpy")
    return project


def manifest_of(project):
    return json.loads(project.run("python", "-c", "import softmax; print(softmax.manifest_json())"))


def test_it_runs_with_nothing_of_ours_installed(project):
    project.run("python", "-c", "import kernelcut_codegen", succeeds=False)
    output = project.run("python", "-c", CALL.replace("float32", "float16"))
    assert output.split() == ["forward_cpu_float16_256_nolog_nocausal", "1.0"]


def test_setuptools_keeps_what_its_build_measured(project):
    generator = [
        sys.executable,
        ROOT / "codegen/__main__.py",
        "--declaration=kernels/declaration.py",
    ]
    run(*generator, "costs", "build", "--out=../new.json", cwd=project.folder / "project")
    units = json.loads((project.folder / "new.json").read_text())["units"]
    assert units["forward_cpu_float16.cpp"]["peak_memory_mb"] > 10


@needs("cuda" in BACKENDS, "nvcc")
def test_each_arch_has_its_own_kernels(project):
    manifest = manifest_of(project)
    assert manifest["targets"] == {
        "sm75": {"archs": ["7.5"], "ptx": None},
        "sm80": {"archs": ["8.0", "8.6"], "ptx": "8.0"},
    }
    forward = [kernel for kernel in manifest["kernels"] if kernel["op"] == "forward"]
    built = {
        name: {(k["width"], k["causal"]) for k in forward if k["implementation"] == name}
        for name in manifest["targets"]
    }
    assert built["sm75"] == {(256, True)}
    assert len(built["sm80"]) == 2 * 2
    (extension,) = project.folder.glob("venv/lib/*/site-packages/softmax/_C*.so")
    assert all(f"sm_{code}".encode() in extension.read_bytes() for code in (75, 80))


def test_the_command_in_a_miss_adds_the_kernel_and_its_own_tests_pass(project):
    *_, cause, command = project.run("python", "-c", CALL, succeeds=False).splitlines()
    assert "no kernel for op=forward dtype=float32 width=200 log=false causal=false" in cause
    before = {kernel["name"] for kernel in manifest_of(project)["kernels"]}
    project.run("env", "-u", "PIP_FIND_LINKS", "sh", "-c", f"cd project && {command}")
    added = {kernel["name"] for kernel in manifest_of(project)["kernels"]} ^ before
    assert {name.split("_")[2] for name in added} == {"float32"}
    assert project.run("python", "-c", CALL).split()[1] == "1.0"

    project.run("pip", "install", "pytest", "kernelcut-codegen==0.1.0+source")
    assert "2 passed" in project.run("pytest", "--import-mode=importlib", "project/test_softmax.py")


def test_with_the_generator_a_miss_in_the_tables_adds_its_kernel(project):
    project.run("pip", "install", "kernelcut-codegen==0.1.0+source")
    wide = CALL.replace("200", "1000")
    own = ["env", "SOFTMAX_CACHE=added"]
    *_, add, _, _ = project.run(*own, "python", "-c", wide, succeeds=False).splitlines()
    assert "-m kernelcut_codegen --library=softmax add" in add
    served = ["forward_cpu_float32_1024_nolog_nocausal", "1.0"]
    assert project.run(*own, "SOFTMAX_FALLBACK=build", "python", "-c", wide).split() == served
    assert "Nothing to add" in project.run(*own, "sh", "-c", add)
    assert project.run(*own, "CXX=absent", "python", "-c", wide).split() == served
    # The narrowest kernel that holds a row serves it, whether it was built or added.
    assert project.run(*own, "python", "-c", CALL).startswith("forward_cpu_float32_256_")


TORCH_SETUP = """
from kernelcut.codegen import build_ext_with, generate
from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CppExtension

sources = generate("kernels/declaration.py", "generated", backends="cpu", select="op=backward")
extension = CppExtension("plain", ["plain.cpp"], include_dirs=["csrc"])
extension.extra_compile_args = {"cxx": ["-g0"]}
setup(ext_modules=[extension], cmdclass={"build_ext": build_ext_with(sources, BuildExtension)})
"""
PLAIN = """
#include "softmax_tables.h"
extern "C" int count() { return softmax::BackwardTable::kernels().size(); }
"""


def test_torchs_build_extension_builds_the_sources(tmp_path):
    project = shutil.copytree(ROOT / "examples/softmax", tmp_path / "project")
    (project / "setup.py").write_text(TORCH_SETUP)
    (project / "plain.cpp").write_text(PLAIN)

    def compiled():
        log = run(sys.executable, "setup.py", "build_ext", "--inplace", cwd=project)
        return re.findall(r"-c generated/(\w+)", log)

    assert len(compiled()) == 2
    (project / "csrc/rows.h").touch()
    assert compiled() == ["backward_cpu_float16"]
    (built,) = project.glob("plain*.so")
    script = f"import ctypes, torch; print(ctypes.CDLL({str(built)!r}).count())"
    assert run(sys.executable, "-c", script, cwd=project) == "2\n"
