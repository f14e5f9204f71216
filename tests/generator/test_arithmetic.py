"""No flag of the user's changes a kernel's results, and a library's own flags stay."""

import os
import shutil
import subprocess
import sys

import pytest
from installs import needs
from libraries import family, library

from kernelcut.codegen import Axis, Implementation, UserError, generate
from kernelcut.codegen.compile.backends import nvcc
from kernelcut.codegen.compile.launcher.arithmetic import exact, exact_command
from kernelcut.codegen.compile.objects import build_library

# Each answer is one that fast math gets wrong.
UNIT = """
extern "C" int is_nan(float x) { return x != x; }
extern "C" float rounded(float x) { return (x + 12582912.0f) - 12582912.0f; }
namespace demo { const char* {{ name }}() { return ""; } }
"""
CUDA_UNIT = """
__global__ void divide(float* x) { x[0] = expf(x[1]) / x[2] + x[3] * x[4]; }
namespace demo { const char* {{ name }}() { return ""; } }
"""
CALLS = """
import ctypes, sys
kernel = ctypes.CDLL(sys.argv[1])
kernel.rounded.restype = ctypes.c_float
smallest = float.fromhex("1p-1074")
print(kernel.is_nan(ctypes.c_float(float("nan"))), kernel.rounded(ctypes.c_float(1.25)))
print(str(smallest * 1))
"""
EXACT_ANSWERS = ["1", "1.0", "5e-324"]


@pytest.fixture(autouse=True)
def no_inherited_flags(monkeypatch):
    for name in ("CXX", "CXXFLAGS", "CUDAFLAGS", "CUDAHOSTCXX", "NVCC_CCBIN"):
        monkeypatch.delenv(name, raising=False)


def built(folder, backend="cpu", flags=(), **options):
    folder.mkdir(exist_ok=True)
    own = [Implementation("own", backend, flags=flags)]
    unit = CUDA_UNIT if backend == "cuda" else UNIT
    declared = library(folder, family("f", Axis.of_ints("n", [1]), implementations=own), unit=unit)
    build_library(generate(declared, folder / "out", **options)[:1], folder / "kernel.so")
    return folder / "kernel.so"


def answers(path):
    return subprocess.check_output([sys.executable, "-c", CALLS, path], text=True).split()


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return str(path)


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        ("-O2 -ffast-math -g", "-O2 -g"),
        ("-Ofast -march=native", "-O3 -march=native"),
        ("-fassociative-math -fno-signed-zeros -ffp-contract=off -mfpmath=387 -mdaz-ftz", ""),
        ("-fp-model fast=2 -fp-model=fast -ffp-model=fast -DA", "-DA"),
        ("--use_fast_math -use_fast_math --ftz true -prec-div=false -lineinfo", "-lineinfo"),
        ("-Xcompiler -ffast-math -Xcompiler=-Wall,-Ofast", "-Xcompiler=-Wall,-O3"),
        ("-Xptxas --fmad=false,-v --compiler-options=-ffast-math", "-Xptxas -v"),
        ("-DMODE=-ffast-math -I fast -Xptxas -v", "-DMODE=-ffast-math -I fast -Xptxas -v"),
    ],
)
def test_inexact_flags_are_taken_out(given, kept):
    assert exact(given.split()) == kept.split()
    own = ["-fno-fast-math", "-ffast-math"]
    assert exact_command([*given.split(), *own]) == [*kept.split(), *own]


@pytest.mark.parametrize(
    "variables",
    [
        {"CXXFLAGS": "-O2 -ffast-math"},
        {"CFLAGS": "-Ofast", "LDFLAGS": "-Ofast"},
        {"CXX": "g++ -funsafe-math-optimizations", "CPPFLAGS": "-ffinite-math-only"},
        {"CXXFLAGS": "@{folder}/flags"},
        {"CXX": "{folder}/wrapper"},
    ],
    ids=str,
)
def test_results_and_denormals_survive_the_users_flags(tmp_path, monkeypatch, variables):
    (tmp_path / "flags").write_text("-Ofast -ffast-math")
    script(tmp_path / "wrapper", 'exec g++ -Ofast -funsafe-math-optimizations "$@"')
    for name, text in variables.items():
        monkeypatch.setenv(name, text.format(folder=tmp_path))
    assert answers(built(tmp_path)) == EXACT_ANSWERS


def test_a_library_may_ask_for_fast_math_itself(tmp_path):
    assert answers(built(tmp_path, flags=["-ffast-math"])) == ["0", "1.25", "5e-324"]


def test_a_compiler_that_insists_on_fast_math_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", script(tmp_path / "wrapper", 'exec g++ "$@" -ffast-math'))
    with pytest.raises(UserError, match="wrapper turns on fast math"):
        built(tmp_path)


@needs(shutil.which("nvcc"), "nvcc")
def test_nvcc_gets_no_fast_math_of_the_users(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDAFLAGS", f"--use_fast_math --fmad false -keep -keep-dir={tmp_path}")
    monkeypatch.setenv("NVCC_APPEND_FLAGS", "-ftz=true --prec-div=false")
    built(tmp_path, "cuda", archs="8.0")
    code = next(tmp_path.glob("*.ptx")).read_text()
    assert "div.rn.f32" in code and "fma.rn.f32" in code and "div.approx" not in code

    monkeypatch.setenv("CUDACXX", script(tmp_path / "nvcc", 'exec nvcc --use_fast_math "$@"'))
    with pytest.raises(UserError, match="gets fast math from a script"):
        built(tmp_path, "cuda", archs="8.0")


def test_nvcc_calls_the_compiler_of_cxx_unless_it_is_given_another(tmp_path, monkeypatch):
    def host():
        return [word for word in nvcc.command("nvcc", [], []) if word.startswith("-ccbin")]

    other = script(tmp_path / "g++-12", "")
    monkeypatch.setenv("CXX", "g++")
    assert host() == []
    monkeypatch.setenv("CXX", f"env {other} -m64")
    assert host() == [f"-ccbin={other}"]
    monkeypatch.setenv("CUDAHOSTCXX", os.devnull)
    assert host() == [f"-ccbin={os.devnull}"]
