"""What ``build_ext_with`` gives each compiler."""

import shutil

import pytest
from installs import needs
from libraries import family, library
from setuptools import Distribution, Extension
from setuptools.command.build_ext import build_ext

from kernelcut.codegen import Axis, Backend, Implementation, build_ext_with, generate

UNIT = """
#if !(FROM_EXTRA && FROM_CFLAGS && FROM_CPPFLAGS && FROM_CXXFLAGS) || defined(__FAST_MATH__)
#error a flag is missing, or one too many
#endif
namespace demo { const char* {{ name }}() { return ""; } }
"""


def build(folder, backend, extra, **options):
    own = family("f", Axis.of_ints("n", [1]), implementations=[Implementation("own", backend)])
    absent = Backend("absent", ".cpp", program="no-such-compiler")
    declared = library(folder, own, unit=UNIT, extra_backends=[absent])
    sources = generate(declared, folder / "out", backends=backend, **options)
    (folder / "empty.cpp").touch()
    extension = Extension("demo", [str(folder / "empty.cpp")], extra_compile_args=extra)
    command = build_ext_with(sources, build_ext)(Distribution({"ext_modules": [extension]}))
    command.build_lib = command.build_temp = str(folder / "build")
    command.ensure_finalized()
    command.run()


@pytest.mark.parametrize(
    ("backend", "options"),
    [
        ("cpu", {}),
        pytest.param("cuda", {"archs": "8.0"}, marks=needs(shutil.which("nvcc"), "nvcc")),
    ],
)
def test_every_kind_of_flag_reaches_a_unit(tmp_path, monkeypatch, backend, options):
    for name in ("CFLAGS", "CPPFLAGS", "CXXFLAGS"):
        monkeypatch.setenv(name, f"-Ofast -D FROM_{name}")
    build(tmp_path, backend, ["-DFROM_EXTRA", "-Wall", "-Werror", "-g0", "-Os"], **options)
    (built,) = tmp_path.glob("build/demo*.so")
    assert b"set_fast_math" not in built.read_bytes()


def test_a_backend_whose_compiler_is_missing_is_an_error(tmp_path):
    with pytest.raises(SystemExit, match="no-such-compiler is not on PATH"):
        build(tmp_path, "absent", [])
