"""Which nvcc a build takes, and what it says where CUDA cannot be built."""

import pytest

from kernelcut.codegen import UserError
from kernelcut.codegen.compile.backends import cuda_toolkit
from kernelcut.codegen.families import LIBRARY
from kernelcut.codegen.select.options import resolve

ARCHS_OF_12_4 = "compute_75 compute_80 compute_86 compute_87 compute_89 compute_90"


@pytest.fixture
def toolkit(tmp_path):
    """Puts a stand-in for nvcc in a folder's bin/. That of "." replaces the one on the PATH."""

    def install(home, version, archs=ARCHS_OF_12_4):
        nvcc = tmp_path / home / "bin/nvcc"
        nvcc.parent.mkdir(parents=True, exist_ok=True)
        nvcc.write_text(f"#!/bin/sh\n[ $1 = --version ] && echo V{version} || echo {archs}\n")
        nvcc.chmod(0o755)
        return str(nvcc)

    return install


@pytest.fixture
def no_nvcc_on_path(tmp_path):
    (tmp_path / "bin/nvcc").unlink()


@pytest.fixture
def gpu_of(program):
    def install(arch, driver="13.0"):
        program("nvidia-smi", f'[ -n "$1" ] && echo {arch} || echo "| CUDA Version: {driver} |"')

    return install


@pytest.mark.usefixtures("no_nvcc_on_path")
def test_a_toolkit_in_its_usual_place_is_found_off_the_path(plan, toolkit):
    toolkit("usr/local/cuda-12.4", "12.4.131")
    newest = toolkit("usr/local/cuda-12.10", "12.10.1")
    assert cuda_toolkit.find_nvcc().path == newest
    assert plan()["options"]["backends"] == ["cpu", "cuda"]


@pytest.mark.usefixtures("no_nvcc_on_path")
def test_pypis_toolkit_is_found_from_an_isolated_build(toolkit, monkeypatch, tmp_path):
    nvcc = toolkit("my [env]/lib/python3.12/site-packages/nvidia/cu13", "13.0.88")
    monkeypatch.setenv("VIRTUAL_ENV", str(tmp_path / "my [env]"))
    assert cuda_toolkit.find_nvcc().path == nvcc


def test_an_old_nvcc_is_refused_with_the_oldest_and_a_newer_one(plan, refusal, toolkit):
    toolkit(".", "12.2.140")
    newer = toolkit("usr/local/cuda", "12.8.93")
    message = refusal()
    assert "nvcc 12.2.140, and the oldest that builds the kernels is 12.4" in message
    assert f"set CUDACXX to {newer}" in message
    assert plan(backends="cpu")["options"]["backends"] == ["cpu"]


def test_a_driver_runs_the_toolkits_of_its_own_major_release_and_older(gpu_of):
    assert cuda_toolkit.driver_problem("13.0.88") is None
    gpu_of("9.0", driver="12.4")
    assert cuda_toolkit.driver_problem("12.8.93") is None
    assert "stops at CUDA 12.4: update the driver" in cuda_toolkit.driver_problem("13.0.88")


@pytest.fixture
def hooks(build_hooks, monkeypatch):
    """The build backend, less all that scikit-build-core would do."""
    monkeypatch.setattr(build_hooks, "_flags", {})
    monkeypatch.setattr(build_hooks, "_is_sdist", False)
    monkeypatch.setattr(build_hooks.build, "get_requires_for_build_wheel", lambda _: [])
    return build_hooks


@pytest.mark.usefixtures("no_nvcc_on_path")
@pytest.mark.parametrize(
    ("settings", "driver", "asks"),
    [
        ({}, None, False),
        ({}, "13.0", True),
        ({}, "12.8", False),
        ({"kernelcut.backends": "cpu"}, "13.0", False),
        ({"kernelcut.backends": "cpu,cuda"}, None, True),
        ({"kernelcut.archs": "9.0"}, None, True),
        ({"kernelcut.config": "kernels.toml"}, None, True),
    ],
    ids=str,
)
def test_a_build_that_needs_nvcc_and_finds_none_asks_for_it(
    hooks, gpu_of, monkeypatch, tmp_path, settings, driver, asks
):
    (tmp_path / "kernels.toml").write_text('schema = 1\nbackends = ["cuda"]\n')
    monkeypatch.chdir(tmp_path)
    if driver:
        gpu_of("9.0", driver)
    asked = hooks.get_requires_for_build_wheel(settings)
    assert asked == ["cuda-toolkit[nvcc,cudart,cccl,crt,nvvm]==13.0.*"] * asks


def test_a_build_that_finds_nvcc_asks_for_none(hooks):
    assert hooks.get_requires_for_build_wheel({"kernelcut.backends": "cuda"}) == []


@pytest.mark.parametrize(
    ("settings", "asks"),
    [
        ({"model": "local"}, False),
        ({"model": "org/name"}, True),
        ({"model": "local, org/name@main"}, True),
        ({"model": "local", "config": "kernels.toml"}, True),
    ],
    ids=str,
)
def test_only_a_model_given_by_its_id_asks_for_the_hub(
    hooks, monkeypatch, tmp_path, settings, asks
):
    (tmp_path / "local").mkdir()
    (tmp_path / "kernels.toml").write_text('schema = 1\nmodel = ["org/name"]\n')
    monkeypatch.chdir(tmp_path)
    flags = {f"kernelcut.{name}": value for name, value in settings.items()}
    asked = hooks.get_requires_for_build_wheel({"kernelcut.backends": "cpu", **flags})
    assert asked == ["huggingface_hub"] * asks


def test_the_versions_local_part_tells_selections_apart(hooks):
    def version(**options):
        hooks._flags.clear()
        hooks.get_requires_for_build_wheel({f"kernelcut.{k}": v for k, v in options.items()})
        return hooks.dynamic_metadata({}, {})["version"]

    usual = version(select="q=bf16 head_dim=64,128", archs="9.0")
    assert usual.startswith(f"{hooks.RELEASE}+cpu.sm90.k")
    assert usual == version(select="head_dim=128 q=bf16; q=bf16 head_dim=64", archs="Hopper")
    others = [version(select="q=bf16 head_dim=64", archs=archs) for archs in ("8.0", "8.9", "9.0")]
    assert len({usual, *others}) == 4
    hooks.build_state("sdist")
    assert version() == hooks.RELEASE


def test_a_gpu_that_is_newer_than_nvcc_gets_ptx(plan, toolkit, gpu_of):
    toolkit(".", "12.4.131")
    gpu_of("12.0")
    result = plan()
    assert result["targets"] == {"sm80": {"archs": ["8.9"], "ptx": "8.9"}}
    assert "will run the PTX of 8.9" in result["notices"]


@pytest.mark.parametrize("variable", ["TORCH_CUDA_ARCH_LIST", "KERNELCUT_ARCHS"])
def test_native_is_the_gpu_present_or_an_error(plan, refusal, gpu_of, monkeypatch, variable):
    monkeypatch.setenv(variable, "native")
    assert "nvidia-smi lists none" in refusal()
    gpu_of("8.6")
    assert plan()["options"]["archs"] == ["8.6"]


@pytest.mark.parametrize("inherited", ["nonsense", "7.0"])
def test_a_toolkit_with_no_arch_to_build_is_an_error(refusal, monkeypatch, inherited):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", inherited)
    assert "To build without cuda, set backends=cpu" in refusal()


@pytest.mark.usefixtures("no_nvcc_on_path")
def test_a_gpu_with_no_toolkit_is_an_error_for_a_build_but_not_for_a_plan(plan, gpu_of):
    gpu_of("9.0")
    with pytest.raises(UserError, match=r"has a GPU.*nvcc was not found.*set backends=cpu"):
        resolve({}, LIBRARY)
    assert plan()["options"]["backends"] == ["cpu", "cuda"]


def test_a_toolkit_that_is_too_new_for_the_driver_builds_only_for_other_machines(
    plan, refusal, gpu_of
):
    gpu_of("9.0", driver="12.8")
    assert "stops at CUDA 12.8" in refusal() and "set backends=cpu" in refusal()
    assert plan(archs="9.0")["options"]["backends"] == ["cpu", "cuda"]
