"""The implementations that kernelcut's families share."""

from .. import Arch, Implementation
from .xmx import adds_xmx

CPU = Implementation("cpu", "cpu")
SM80 = Implementation("sm80", "cuda")
SM90 = Implementation("sm90", "cuda", Arch(9, 0))
SYCL = Implementation("sycl", "sycl")
XMX = Implementation("xmx", "sycl", wanted=adds_xmx)
