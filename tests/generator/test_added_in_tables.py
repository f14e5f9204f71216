"""An added kernel is compiled as a built one is, and the typed tables see it."""

import ctypes
import shutil
from types import SimpleNamespace

import pytest
from projects import configure, run

from kernelcut.codegen import Installed, load_library

pytestmark = pytest.mark.slow

FILES = {
    "CMakeLists.txt": """
cmake_minimum_required(VERSION 3.24)
project(demo LANGUAGES CXX)
include(FetchContent)
FetchContent_Declare(kernelcut SOURCE_DIR unused)
FetchContent_MakeAvailable(kernelcut)
kernelcut_add_kernels(demo DECLARATION kernels.py SOURCE_DIR src HEADERS ../outside
                      INSTALL_SOURCES demo)
target_compile_definitions(demo_kernels PRIVATE THOUSANDS=7000)
target_compile_options(demo_kernels PRIVATE "SHELL:-D TENS=30")
add_library(binding MODULE binding.cpp)
target_link_libraries(binding PRIVATE demo_kernels)
install(TARGETS binding DESTINATION demo)
install(FILES kernels.py unit.j2 DESTINATION demo)
""",
    "kernels.py": """
from pathlib import Path
from kernelcut_codegen import Axis, Family, Implementation, Library, RoundUp

class F(Family):
    name, signature, header, template = "f", "int()", "shared.h", "unit.j2"
    axes = [Axis.of_tuples("tile", [(1, 2), (3, 4)]), Axis.of_sizes("n", [1, 9])]
    implementations = [Implementation("cpu", "cpu")]
    folds = [RoundUp("next", "a call runs on the next built size", "n")]

LIBRARY = Library("demo", [F()], Path(__file__).parent)
""",
    "unit.j2": """
#include "hundreds.h"
#include "shared.h"
namespace demo { int {{ name }}() { return shared() + THOUSANDS + kHundreds + TENS + {{ n }}; } }
""",
    "src/shared.h": "int shared();",
    "src/cpu/shared.cpp": "int shared() { return 10000; }",
    "../outside/hundreds.h": "constexpr int kHundreds = 500;",
    "binding.cpp": """
#include "demo_tables.h"
using demo::FTable;
extern "C" const char* manifest() { return demo::manifest_json(); }
extern "C" int count() { return FTable::kernels().size(); }
extern "C" int call(int n) try {
  return FTable::require({}, {{3, 4}, n})();
} catch (const demo::KernelNotBuiltError&) {
  return -1;
}
""",
}


def test_with_its_checkout_gone_a_library_adds_kernels(tmp_path, monkeypatch):
    source, package = tmp_path / "checkout/project", tmp_path / "site/demo"
    for name, text in FILES.items():
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).write_text(text)
    configure(source, "-DDEMO_SELECT=tile=* n=5", f"-DCMAKE_INSTALL_PREFIX={package.parent}")
    run("cmake", "--build", "build", "--target", "install", cwd=source)
    shutil.rmtree(source.parent)

    monkeypatch.setenv("DEMO_CACHE", str(tmp_path / "cache"))
    binding = ctypes.CDLL(str(package / "libbinding.so"))
    binding.manifest.restype = ctypes.c_char_p
    module = SimpleNamespace(
        __name__="demo.binding",
        __file__=package / "libbinding.so",
        manifest_json=lambda: binding.manifest().decode(),
    )
    installed = Installed(load_library(package / "kernels.py"), module)
    assert [binding.call(n) for n in (1, 5, 6)] == [17535, 17535, -1]

    assert len(installed.add("tile=3/4 n=2")) == 1
    monkeypatch.setenv("DEMO_FALLBACK", "build")
    assert [binding.call(n) for n in (1, 3, 8, 6)] == [17532, 17535, 17538, 17538]
    assert binding.count() == len(installed.inventory.kernels) == 4
