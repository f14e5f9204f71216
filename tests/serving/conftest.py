"""vLLM runs in processes of its own, with the packages that .ci/install-vllm put in a folder."""

import os
import site
import sys
from pathlib import Path

import pytest

IN_VLLM = Path(__file__).parent / "in_vllm"
collect_ignore = [IN_VLLM.name]  # test_vllm.py runs those in a process that has vLLM

SETTINGS = {
    # No process reports its use, and none looks for an address beyond the loopback.
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    # vLLM's model runner is written in Triton, whose interpreter needs no GPU.
    "CUDA_VISIBLE_DEVICES": "",
    "TRITON_INTERPRET": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "TORCHDYNAMO_DISABLE": "1",  # some models compile their norms even in eager mode
    "OMP_NUM_THREADS": "1",
}


@pytest.fixture
def vllm_folder():
    folder = os.getenv("KERNELCUT_TEST_VLLM")
    if not folder:
        stop = pytest.fail if os.getenv("KERNELCUT_TEST_STRICT") == "1" else pytest.skip
        stop("needs KERNELCUT_TEST_VLLM, a folder that .ci/install-vllm has filled")
    return Path(folder).resolve()


@pytest.fixture
def vllm_python():
    """One that has Triton and torchvision."""
    return os.getenv("KERNELCUT_TEST_NEWEST_TORCH") or sys.executable


@pytest.fixture
def vllm_environment(vllm_folder, tmp_path):
    plugin = tmp_path / "python_only_platform-0.dist-info"
    plugin.mkdir()
    (plugin / "METADATA").write_text("Name: python_only_platform\nVersion: 0\n")
    (plugin / "entry_points.txt").write_text(
        "[vllm.platform_plugins]\npython_only = python_only_platform:choose\n"
    )
    # That Python finds the kernelcut under test after its own packages.
    (tmp_path / "sitecustomize.py").write_text(
        f"import site\nfor folder in {site.getsitepackages()!r}:\n    site.addsitedir(folder)\n"
    )
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("VLLM_")}
    return inherited | {
        **SETTINGS,
        "PYTHONPATH": os.pathsep.join(map(str, (vllm_folder, IN_VLLM, tmp_path))),
        "VLLM_CACHE_ROOT": str(tmp_path / "cache"),
        "VLLM_CONFIG_ROOT": str(tmp_path / "config"),
        "KERNELCUT_CACHE": str(tmp_path / "kernels"),
    }
