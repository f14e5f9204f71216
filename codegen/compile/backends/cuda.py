"""CUDA, compiled by nvcc for each arch."""

import re
import shlex
import subprocess

from ...declare.backend import Backend
from ...declare.cost import Cost
from ..toolchain import SCRIPTS
from .cuda_archs import CudaArchs
from .cuda_toolkit import PYPI_TOOLKIT, PYPI_TOOLKIT_MAJOR, find_nvcc, has_gpu


def _link(nvcc: str, *_: object) -> list[str]:
    """nvcc may be a script or a link, so it is asked where its toolkit is."""
    steps = subprocess.run([nvcc, "--dryrun", "any.o"], capture_output=True, text=True, check=False)
    settings = dict(re.findall(r"^#\$ (TOP|LIBRARIES)=(.*)", steps.stderr, re.MULTILINE))
    folders = [
        *shlex.split(settings["LIBRARIES"]),
        f"-L{settings['TOP']}/lib",
    ]  # the last is PyPI's
    return [*folders, "-lcudart_static", "-ldl", "-lrt", "-lpthread"]


BACKEND = Backend(
    "cuda",
    ".cu",
    Cost(2, 190, 0.05),
    find_nvcc,
    "nvcc was not found on PATH, in /usr/local/cuda, or through CUDA_HOME or CUDACXX "
    f"(`pip install '{PYPI_TOOLKIT}=={PYPI_TOOLKIT_MAJOR}.*'` gives one for drivers of CUDA "
    f"{PYPI_TOOLKIT_MAJOR}, and conda-forge's cuda-nvcc for older ones)",
    archs=CudaArchs(),
    flags=("--expt-relaxed-constexpr", "-Xcompiler=-fPIC"),
    link=_link,
    compiler_option="nvcc",
    language="CUDA",
    script=SCRIPTS / "cuda.cmake",
    has_device=has_gpu,
)
