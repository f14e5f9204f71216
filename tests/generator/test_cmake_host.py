"""The CMake function inside a project that has targets and settings of its own."""

import json
import shutil

import pytest
from installs import needs
from projects import configure, run

pytestmark = pytest.mark.slow

DECLARATION = """
from pathlib import Path
from kernelcut_codegen import Axis, Backend, Family, Implementation, Library

class F(Family):
    name, signature, header, template = "f", "int()", "cstddef", "unit.j2"
    axes = [Axis.of_ints("n", [{n}])]
    implementations = [Implementation("own", "{backend}", flags=["-DSCALE=10"])]

TOY = Backend("toy", ".toy", flags=["-DTOY"])
LIBRARY = Library("{name}", [F()], Path(__file__).parent, extra_backends=[TOY])
"""
UNIT = """
namespace {{ "first" if n == 1 else "second" }} {
int {{ name }}() { return {{ n }} * SCALE; }
}
"""

# Fetched by its top folder, which must not build kernelcut.
HOST = """
cmake_minimum_required(VERSION 3.24)
project(host LANGUAGES {languages})
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
include(FetchContent)
FetchContent_Declare(kernelcut SOURCE_DIR unused)
FetchContent_MakeAvailable(kernelcut)
add_library(before OBJECT before.{suffix})
kernelcut_add_kernels(first DECLARATION first.py SOURCE_DIR .)
kernelcut_add_kernels(second DECLARATION second.py SOURCE_DIR .)
add_library(after OBJECT after.{suffix})
add_executable(main main.cpp)
target_link_libraries(main PRIVATE first_kernels second_kernels)
"""
PROPERTIES = """
target_include_directories(first_kernels PRIVATE /outside)
target_compile_definitions(first_kernels PRIVATE OWN=1)
target_compile_options(first_kernels PRIVATE -Wshadow)
target_link_options(first_kernels PRIVATE -fsycl-max-parallel-link-jobs=2)
"""
MAIN = """
#include <cstdio>
#include "first_tables.h"
#include "second_tables.h"
int main() {
  std::printf("%d %d", first::FTable::kernels()[0](), second::FTable::require({}, {2})());
}
"""


def host(tmp_path, backend, languages, suffix):
    folder = tmp_path / "host"
    folder.mkdir()
    files = {
        "CMakeLists.txt": HOST.format(languages=languages, suffix=suffix),
        "first.py": DECLARATION.format(name="first", n=1, backend=backend),
        "second.py": DECLARATION.format(name="second", n=2, backend="toy"),
        "unit.j2": UNIT,
        "main.cpp": MAIN,
        f"before.{suffix}": "",
        f"after.{suffix}": "",
    }
    for name, text in files.items():
        (folder / name).write_text(text)
    return folder


def commands(folder):
    entries = json.loads((folder / "build/compile_commands.json").read_text())
    return {each["file"].rpartition("/")[2].partition(".")[0]: each["command"] for each in entries}


def test_two_libraries_share_a_folder_and_one_has_its_own_backend(tmp_path):
    folder = host(tmp_path, "cpu", "CXX", "cpp")
    configure(folder)
    run("cmake", "--build", "build", cwd=folder)
    assert run(folder / "build/main", cwd=folder) == "10 20"
    compiled = commands(folder)
    assert compiled["after"] == compiled["before"].replace("before", "after")
    assert "-DTOY" in compiled["f_own_2"] and "-DTOY" not in compiled["f_own_1"]


@needs(shutil.which("nvcc"), "nvcc")
def test_the_hosts_archs_are_the_default_and_stay_its_own(tmp_path):
    folder = host(tmp_path, "cuda", "CXX CUDA", "cu")
    configure(folder, "-DCMAKE_CUDA_ARCHITECTURES=89-real")
    compiled = commands(folder)
    assert "sm_89" in compiled["after"]
    assert compiled["after"] == compiled["before"].replace("before", "after")
    assert "code=sm_89" in compiled["f_own_1"] and "sm_90" not in compiled["f_own_1"]

    configure(folder, "-DFIRST_ARCHS=9.0")
    compiled = commands(folder)
    assert "sm_90" in compiled["f_own_1"] and "sm_89" not in compiled["f_own_1"]
    assert "sm_89" in compiled["after"]


@needs(shutil.which("nvcc"), "nvcc")
def test_nvcc_calls_the_projects_compiler_where_the_one_on_the_path_is_of_no_use(
    tmp_path, monkeypatch
):
    folder, good = host(tmp_path, "cuda", "CXX", "cpp"), shutil.which("g++")
    for name in ("gcc", "g++"):
        (tmp_path / name).write_text("#!/bin/sh\necho 'unsupported GNU version' >&2; exit 1\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.setenv("CXX", good)
    monkeypatch.setenv("CUDAFLAGS", "-Ofast")
    configure(folder, "-DFIRST_ARCHS=8.0")
    assert f"-ccbin={good}" in commands(folder)["f_own_1"]


def test_a_backends_own_compiler_is_never_replaced_by_that_of_cxx(tmp_path):
    folder = host(tmp_path, "toy", "CXX", "cpp")
    declaration = folder / "first.py"
    declaration.write_text(declaration.read_text().replace('flags=["-DTOY"]', 'program="true"'))
    assert "give their Backend a `language`" in configure(folder, succeeds=False)


@needs(shutil.which("icpx"), "icpx")
def test_a_targets_properties_reach_its_sycl_units(tmp_path):
    folder = host(tmp_path, "sycl", "CXX", "cpp")
    with (folder / "CMakeLists.txt").open("a") as file:
        file.write(PROPERTIES)
    configure(folder)
    steps = run("ninja", "-t", "commands", "main", cwd=folder / "build").splitlines()
    compiling, linking = (step for step in steps if " -fsycl " in step)
    assert all(flag in compiling for flag in ("-I/outside", "-DOWN=1", "-Wshadow", "-DSCALE=10"))
    assert "-fsycl-max-parallel-link-jobs=2" in linking
