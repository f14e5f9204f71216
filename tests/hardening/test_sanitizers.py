"""The binding and the CPU kernels of every family, under AddressSanitizer and UBSan."""

import subprocess

import pytest
from installs import ROOT, Install

FLAGS = "-fsanitize=address,undefined -fno-sanitize-recover=all -g1"
SELECT = (
    "q=bf16 kv=bf16,e4m3 head_dim=128; q=e5m2 o=fp16 head_dim=64; "
    "op=decode,sparse q=bf16 head_dim=576/512; op=sparse q=bf16 kv=e4m3; op=indexer head_dim=128"
)
TESTS = ["hardening/test_properties.py", "hardening/test_bad_metadata.py"]

# The kernel trusts the sizes of a tensor whose storage has since shrunk.
READS_PAST_THE_END = """
import torch, kernelcut
v, s = torch.zeros(4, 2, 4, 64), torch.zeros(4, 2, 4)
v.untyped_storage().resize_(v.nbytes - 64)
kernelcut.merge_states(v, s, lse_base="e")
"""


@pytest.mark.slow
def test_no_sanitizer_has_anything_to_report(tmp_path):
    install = Install(tmp_path)
    install.build(select=SELECT, backends="cpu", env={"CXXFLAGS": FLAGS})
    # ASan must be loaded first, and finds the C++ runtime's throw only if that is loaded with it.
    runtimes = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    install.environment |= {
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0",  # Python and torch keep memory until they exit
        "KERNELCUT_TEST_STRICT": "1",
    }
    report = install.run(install.python, "-c", READS_PAST_THE_END, succeeds=False)
    assert "ERROR: AddressSanitizer" in report and "READ of size" in report

    install.verify()
    runner = [install.python, "-m", "pytest", "-qx", "--capture=sys", "-pno:cacheprovider"]
    install.run(*runner, *(ROOT / "tests" / name for name in TESTS))
