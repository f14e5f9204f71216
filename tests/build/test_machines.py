"""Builds and installs on machines that are short of memory, read-only, or made for other GPUs."""

import re

import pytest
from installs import OBEYING_PERMISSIONS, PRIVATE_MOUNTS, SMALLEST, needs, works

from kernelcut.codegen.compile.backends.cuda_toolkit import find_nvcc

# torch is told that it has an A10, whose arch is 8.6.
ON_ANOTHER_GPU = """
import torch, kernelcut
torch.cuda.is_available = lambda: True
torch.cuda.current_device = lambda: 0
torch.cuda.get_device_capability = lambda device: (8, 6)
answer = kernelcut.supports(op="decode", q="bf16", head_dim=64, device="cuda")
print(bool(answer), answer.reason)
"""


@needs(works(*PRIVATE_MOUNTS, "true"), "user namespaces")
@pytest.mark.parametrize(("variables", "jobs"), [({}, 1), ({"MAX_JOBS": "3"}, 3)], ids=str)
def test_a_containers_memory_cap_sets_the_job_count_unless_max_jobs_does(
    new_install, tmp_path, variables, jobs
):
    """The build sees a stand-in for the cgroup files, of both versions."""
    (tmp_path / "memory").mkdir()
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        (tmp_path / name).write_text(f"{600 << 20}\n")
    capped = [
        *PRIVATE_MOUNTS,
        "sh",
        "-c",
        'mount --bind "$0" /sys/fs/cgroup && exec "$@"',
        tmp_path,
    ]
    install = new_install()
    log = install.build(**SMALLEST, under=capped, env=variables)
    assert f"Compilers at once: {jobs}" in log
    assert install.most_compilers_at_once <= jobs


@needs(find_nvcc(), "nvcc")
def test_an_inherited_arch_list_and_a_gpu_that_it_left_out(new_install):
    install = new_install()
    inherited = {"TORCH_CUDA_ARCH_LIST": "7.0;7.5;9.0+PTX"}
    log = install.build(select=SMALLEST["select"], backends="cpu,cuda", env=inherited)
    assert re.findall(r"skipping CUDA arch (\S+):", log) == ["7.0", "7.5"]
    assert set(re.findall(r",code=(\w+)", (install.build_folder / "build.ninja").read_text())) == {
        "sm_90a"
    }

    answer = install.run(install.python, "-c", ON_ANOTHER_GPU)
    assert "False the GPU's arch is 8.6, and this install was built for 9.0" in answer
    install.run("sh", "-c", answer.splitlines()[-1], env=inherited)
    answer = install.run(install.python, "-c", ON_ANOTHER_GPU)
    assert "True served by decode_sm80_bf16_bf16_bf16_d64" in answer
    assert set(install.probe()[0]["targets"]) == {"sm80", "sm90"}


def test_a_read_only_install_and_home(new_install, tmp_path):
    install = new_install()
    install.build("--no-compile", **SMALLEST)
    del install.environment["KERNELCUT_CACHE"]
    home = install.folder / "home"
    home.mkdir()
    elsewhere = ("XDG_", "HF_HOME")
    install.environment = {
        **{k: v for k, v in install.environment.items() if not k.startswith(elsewhere)},
        "HOME": str(home),
    }
    install.run("chmod", "-R", "a-w", install.folder)
    try:
        for folder in (home, install.site / "kernelcut", install.folder):
            install.run(*OBEYING_PERMISSIONS, "touch", folder / "file", succeeds=False)
        install.verify(under=OBEYING_PERMISSIONS)
        for command in (["list"], ["plan"], ["doctor"], ["explain", SMALLEST["select"]]):
            install.run(*OBEYING_PERMISSIONS, install.script, *command)

        add = [*OBEYING_PERMISSIONS, install.script, "add", "op=decode q=bf16 head_dim=128"]
        assert "set KERNELCUT_CACHE" in install.run(*add, succeeds=False)
        assert "decode_cpu" in install.run(*add, env={"KERNELCUT_CACHE": str(tmp_path)})
    finally:
        install.run("chmod", "-R", "u+w", install.folder)
