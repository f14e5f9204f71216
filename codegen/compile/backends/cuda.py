"""CUDA, compiled by nvcc for each arch."""

from ...declare.backend import Backend
from ...declare.cost import Cost
from ..toolchain import SCRIPTS
from . import nvcc
from .cuda_archs import CudaArchs
from .cuda_toolkit import PYPI_TOOLKIT, PYPI_TOOLKIT_MAJOR, driver_problem, find_nvcc, has_gpu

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
    link=nvcc.link_flags,
    compiler_option="nvcc",
    language="CUDA",
    script=SCRIPTS / "cuda.cmake",
    has_device=has_gpu,
    base_cost=Cost(1.2, 190, 0.63),
    variable="CUDAFLAGS",
    command=nvcc.command,
    check=nvcc.require_exact,
    host=nvcc.host_compiler,
    problem=lambda compiler: driver_problem(compiler.version),
    threaded=lambda threads: [f"--split-compile={threads}"],
)
