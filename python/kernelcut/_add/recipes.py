"""The command lines that make a library of one unit, for each backend."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from kernelcut.codegen import UserError
from kernelcut.codegen.compile.backends.cuda_toolkit import driver_problem
from kernelcut.codegen.compile.backends.sycl import DEVICE_LINK
from kernelcut.codegen.declare.compiler import Compiler

Command = list[str]

# How many cores one unit keeps busy, where that is more than one.
BUSY_CORES = {"cuda": 2}

# Commands run in a scratch folder, which has the generated files and a link named csrc.
_LANGUAGE = ["-std=c++17", "-O3", "-DNDEBUG", "-Icsrc", "-I."]
_LIBRARY_CODE = ["-fPIC", "-fvisibility=hidden", "-fvisibility-inlines-hidden"]
# The library's copy of a runtime must not mix with torch's, or with that of another kernel.
_LINKER = ["--exclude-libs=ALL", "--no-undefined", "--strip-debug"]
_SYCL = ["-fsycl", "-O2", "-fPIC", "-fp-model=precise", "-no-intel-lib"]
_SYCL += ["-fsycl-device-code-split=per_kernel", "-fno-sycl-id-queries-fit-in-int"]


@dataclass(frozen=True)
class Recipe:
    compiler: str  # as the manifest names it
    identity: Sequence[str]  # all that tells its compilers from others
    compile_unit: Command
    compile_shared: Command  # the hand-written sources that every unit of the backend links
    link: Callable[[list[str], str], list[Command]]  # of the objects and the library's name
    # Flags that let one unit use several threads. They must not change its code.
    threaded: Callable[[int], Command] = lambda threads: []


def recipe_for(backend: str, compiler: Compiler | None) -> Recipe:
    if backend == "cpu":
        return _cpu()
    assert compiler is not None
    return {"cuda": _cuda, "sycl": _sycl}[backend](compiler)


def _cpu() -> Recipe:
    host, about = _host_compiler()
    compiling = [*host, *_from_environment("CXXFLAGS"), *_LANGUAGE, *_LIBRARY_CODE]
    return Recipe(
        about.partition("\n")[0],
        [about],
        compiling,
        compiling,
        lambda objects, library: [_host_link(host, objects, library)],
    )


def _cuda(nvcc: Compiler) -> Recipe:
    if problem := driver_problem(nvcc.version):
        raise UserError(f"{nvcc.path} is no use here, as {problem}")
    host, about = _host_compiler("CUDAHOSTCXX" if os.environ.get("CUDAHOSTCXX") else "CXX")
    driver = [os.path.abspath(nvcc.path), "--forward-unknown-to-host-compiler"]
    if os.environ.get("CUDAHOSTCXX"):
        driver.append(f"-ccbin={host[0]}")
    compiling = [*driver, *_from_environment("CUDAFLAGS"), *_LANGUAGE, *_LIBRARY_CODE]
    # PyPI's toolkit has lib/, where its nvcc looks for lib64/.
    libraries = Path(nvcc.path).resolve().parents[1] / "lib"
    linking = [*driver, "--shared", "--no-device-link", "--cudart=static", f"-L{libraries}"]
    linking += [f"-Xlinker={flag}" for flag in _LINKER]
    hidden_flags = map(_from_environment, ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "NVCC_CCBIN"))
    return Recipe(
        f"{nvcc.vendor} {nvcc.version}",
        [nvcc.version, about, *map(shlex.join, hidden_flags)],
        compiling,
        compiling,
        lambda objects, library: [[*linking, *objects, "-o", library]],
        lambda threads: [f"--split-compile={threads}"],
    )


def _sycl(icpx: Compiler) -> Recipe:
    host, about = _host_compiler()
    driver = [os.path.abspath(icpx.path), *_SYCL]
    runtime = Path(icpx.path).resolve().parents[1] / "lib/libsycl.so"

    def link(objects: list[str], library: str) -> list[Command]:
        images = f"{library}.images.o"  # without them a launch finds no kernel
        inputs = [*objects, images, str(runtime), f"-Wl,-rpath,{runtime.parent}"]
        return [
            [*DEVICE_LINK, *driver, "-fsycl-link", *objects, "-o", images],
            _host_link(host, inputs, library),
        ]

    compiling = [driver[0], *_LANGUAGE, *_LIBRARY_CODE, *driver[1:]]
    return Recipe(
        f"{icpx.vendor} {icpx.version}", [icpx.version, about], compiling, compiling, link
    )


def _host_link(host: Command, inputs: list[str], library: str) -> Command:
    flags = [*_from_environment("CXXFLAGS"), *_from_environment("LDFLAGS"), "-shared", "-pthread"]
    return [*host, *flags, f"-Wl,{','.join(_LINKER)}", *inputs, "-ldl", "-o", library]


def _host_compiler(variable: str = "CXX") -> tuple[Command, str]:
    """Its command, and its answer to --version."""
    name, *arguments = _from_environment(variable) or [shutil.which("c++") or "g++"]
    path = shutil.which(name)
    if path is None:
        raise UserError(f"the C++ compiler {name} was not found: install g++, or set {variable}")
    command = [os.path.abspath(path), *arguments]
    answer = subprocess.run([*command, "--version"], capture_output=True, text=True, check=False)
    return command, answer.stdout


def _from_environment(variable: str) -> list[str]:
    return shlex.split(os.environ.get(variable, ""))
