"""CUDA, compiled by nvcc for each arch."""

from ..cost import Cost
from ..toolchain import find_nvcc
from .backend import Backend

BACKEND = Backend(
    "cuda",
    ".cu",
    Cost(2, 190, 0.05),
    find_nvcc,
    "nvcc was not found on PATH, or through CUDA_HOME or CUDACXX",
)
