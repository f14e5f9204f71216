"""SYCL, compiled by Intel's DPC++ to SPIR-V, which a device's driver translates on first use.

For the Intel GPUs that ``archs`` names, a build has machine code too.
"""

from __future__ import annotations

import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from ...declare.backend import Backend
from ...declare.compiler import Compiler
from ...declare.cost import Cost
from ...errors import UserError
from ..toolchain import SCRIPTS
from .sycl_archs import IntelArchs

INSTALL = "micromamba create -p DIR -c conda-forge dpcpp_linux-64"
TBB = "tbb>=2022.3"
# As cmake/sycl.cmake has them. icpx has fast math on unless it is told otherwise.
_FLAGS: tuple[str, ...] = ("-fsycl", "-O2", "-fPIC", "-fp-model=precise", "-no-intel-lib")
_FLAGS += ("-fsycl-device-code-split=per_kernel", "-fno-sycl-id-queries-fit-in-int")
# Goes before the command of a device link.
DEVICE_LINK = (sys.executable, "-IS", str(Path(__file__).with_name("device_link.py")))


def find_icpx(given: str = "") -> Compiler | None:
    path = shutil.which(given or "icpx")
    if path is None:
        return None
    answer = subprocess.run([path, "--version"], capture_output=True, text=True, check=False)
    version = re.search(r"DPC\+\+/C\+\+ Compiler ([0-9.]+)", answer.stdout)
    if version is None:
        raise UserError(f"{path} does not answer --version as Intel's DPC++ compiler does")
    return Compiler(path, "Intel", version[1])


def _link(icpx: str, objects: Sequence[str], folder: Path) -> list[str]:
    images = str(folder / "device-images.o")  # without them a launch finds no kernel
    subprocess.run([*DEVICE_LINK, icpx, *_FLAGS, "-fsycl-link", *objects, "-o", images], check=True)
    libraries = Path(icpx).resolve().parents[1] / "lib"
    return [images, str(libraries / "libsycl.so"), f"-Wl,-rpath,{libraries}"]


BACKEND = Backend(
    "sycl",
    ".cpp",
    Cost(3.2, 220, 0.05),
    find_icpx,
    f"icpx was not found on PATH (`{INSTALL}` puts it in DIR/bin)",
    requires=(TBB,),  # for the CPU device: see docs/sycl.md
    usual=False,
    archs=IntelArchs(),
    flags=_FLAGS,
    link=_link,
    script=SCRIPTS / "sycl.cmake",
)
