"""vLLM runs in processes of its own, with the packages that .ci/install-vllm put in a folder."""

import os
from pathlib import Path

import pytest

IN_VLLM = Path(__file__).parent / "in_vllm"

# No process reports its use, and none looks for an address beyond the loopback.
SETTINGS = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}


@pytest.fixture
def vllm_environment(tmp_path):
    folder = os.getenv("KERNELCUT_TEST_VLLM")
    if not folder:
        stop = pytest.fail if os.getenv("KERNELCUT_TEST_STRICT") == "1" else pytest.skip
        stop("needs KERNELCUT_TEST_VLLM, a folder that .ci/install-vllm has filled")
    plugin = tmp_path / "python_only_platform-0.dist-info"
    plugin.mkdir()
    (plugin / "METADATA").write_text("Name: python_only_platform\nVersion: 0\n")
    (plugin / "entry_points.txt").write_text(
        "[vllm.platform_plugins]\npython_only = python_only_platform:choose\n"
    )
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("VLLM_")}
    return inherited | {
        **SETTINGS,
        "PYTHONPATH": os.pathsep.join(map(str, (Path(folder).resolve(), IN_VLLM, tmp_path))),
        "VLLM_CACHE_ROOT": str(tmp_path / "cache"),
        "VLLM_CONFIG_ROOT": str(tmp_path / "config"),
    }
