"""Runs icpx's device link: ``python device_link.py ICPX FLAGS... OBJECTS... -o OUTPUT``

It must name the Intel GPUs that the objects were compiled for, and icpx then calls ocloc for each
kernel. An old ocloc, such as Debian 12's, takes neither its options nor its SPIR-V, so this script
then stands between the two.
"""

from __future__ import annotations

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from array import array
from pathlib import Path

_GPU_SECTION = re.compile(rb"__CLANG_OFFLOAD_BUNDLE__sycl-spir64_gen-unknown-unknown-(\w+)")
_AS_OCLOC = "--as-ocloc"
_NEWER_OPTION = "-device_options"

_HEADER_WORDS = 5
_DECORATE, _USER_SEMANTIC = 71, 5635  # an instruction of SPIR-V, and its kind for annotations
_LARGE_REGISTER_FILE = b"num-thread-per-eu 4"


def link(command: list[str]) -> int:
    objects = (Path(word) for word in command if word.endswith(".o") and word != command[-1])
    gpus = sorted(
        {gpu.decode() for each in objects for gpu in _GPU_SECTION.findall(each.read_bytes())}
    )
    if not gpus:
        return subprocess.call(command)
    command = [*command, f"-fsycl-targets={','.join(f'intel_gpu_{gpu}' for gpu in gpus)},spir64"]

    ocloc = shutil.which("ocloc") or "ocloc"
    usage = subprocess.run(
        [ocloc, "compile", "--help"], capture_output=True, text=True, check=False
    )
    if _NEWER_OPTION in usage.stdout:
        return subprocess.call(command)
    translator = Path(command[0]).resolve().parent / "compiler/llvm-spirv"
    itself = [sys.executable, "-IS", os.path.abspath(__file__), _AS_OCLOC, ocloc, str(translator)]
    with tempfile.TemporaryDirectory() as folder:
        stand_in = Path(folder, "ocloc")
        stand_in.write_text(f'#!/bin/sh\nexec {shlex.join(itself)} "$@"\n')
        stand_in.chmod(0o755)
        path = os.pathsep.join([folder, os.environ["PATH"]])
        return subprocess.call(command, env=os.environ | {"PATH": path})


def run_old_ocloc(ocloc: str, translator: str, *given: str) -> int:
    arguments = list(given)
    if _NEWER_OPTION in arguments:
        start = arguments.index(_NEWER_OPTION)
        del arguments[start : start + 3]
    device = arguments.index("-device") + 1
    arguments[device] = arguments[device].replace("_", "-")

    module = Path(arguments[arguments.index("-file") + 1])
    code = module.read_bytes()
    if _LARGE_REGISTER_FILE in code:
        arguments += ["-options", "-ze-opt-large-register-file"]
    module.write_bytes(_without_annotations(code))
    # Translating it back and forth also gives the builtin variables the form that ocloc expects.
    bitcode = module.with_suffix(".bc")
    subprocess.run(
        [translator, "-r", "--spirv-target-env=SPV-IR", module, "-o", bitcode], check=True
    )
    older = ["-spirv-max-version=1.2", "-spirv-ext=-all,+SPV_INTEL_subgroups"]
    subprocess.run([translator, *older, bitcode, "-o", module], check=True)
    return subprocess.call([ocloc, "-q", *arguments])


def _without_annotations(code: bytes) -> bytes:
    """The translator cannot write them again once it has read them."""
    words = array("I", code)
    kept, start = words[:_HEADER_WORDS], _HEADER_WORDS
    while start < len(words):
        length, opcode = divmod(words[start], 1 << 16)
        if opcode != _DECORATE or words[start + 2] != _USER_SEMANTIC:
            kept += words[start : start + length]
        start += length
    return kept.tobytes()


if __name__ == "__main__":
    sys.exit(run_old_ocloc(*sys.argv[2:]) if sys.argv[1] == _AS_OCLOC else link(sys.argv[1:]))
