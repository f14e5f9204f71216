"""What a run was measured on."""

import platform
import sys
from importlib.metadata import distributions

import torch

from kernelcut._bench.workload import Workload

_DISTRIBUTION_OF = {
    "kernelcut": "kernelcut",
    "fa3_fwd_interface": "fa3-fwd",
    "flashinfer": "flashinfer-python",
    "vllm": "vllm",
}


def default_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def describe(workloads: list[Workload]) -> dict[str, str]:
    devices = {workload.device for workload in workloads}
    facts = {}
    if "cuda" in devices:
        facts["GPU"] = torch.cuda.get_device_name()
        facts["CUDA"] = str(torch.version.cuda)
        facts["cuDNN"] = str(torch.backends.cudnn.version())  # type: ignore[no-untyped-call]
    if "cpu" in devices:
        features = torch.backends.cpu.get_cpu_capability()
        facts["CPU"] = f"{platform.machine()} {features}, {torch.get_num_threads()} threads"
    facts["torch"] = str(torch.__version__)
    for module, name in _DISTRIBUTION_OF.items():
        if module in sys.modules and (installed := next(iter(distributions(name=name)), None)):
            facts[name] = installed.version
    return facts
