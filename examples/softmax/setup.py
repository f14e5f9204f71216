"""SOFTMAX_SELECT, SOFTMAX_BACKENDS and SOFTMAX_ARCHS in the environment choose the kernels."""

import pybind11
from kernelcut_codegen import build_ext_with, generate
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCES = generate("kernels/declaration.py", "build/generated")

setup(
    ext_modules=[
        Extension(
            "softmax._C",
            ["csrc/binding.cpp"],
            include_dirs=["csrc", pybind11.get_include()],
            extra_compile_args=["-std=c++17", "-g0"],
        )
    ],
    # torch's BuildExtension may stand in the place of build_ext.
    cmdclass={"build_ext": build_ext_with(SOURCES, build_ext, install_sources="csrc")},
)
