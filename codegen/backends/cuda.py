"""CUDA, compiled by nvcc for each arch."""

from pathlib import Path

from ..cost import Cost
from ..toolchain import PYPI_TOOLKIT, PYPI_TOOLKIT_MAJOR, find_nvcc, has_gpu
from .backend import SCRIPTS, Backend
from .cuda_archs import CudaArchs


def _link(nvcc: str, *_: object) -> list[str]:
    home = Path(nvcc).resolve().parents[1]
    folders = [f"-L{home / name}" for name in ("lib64", "lib") if (home / name).is_dir()]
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
