"""Each way to get kernelcut gives an install that works away from the checkout."""

import os
import shutil
import zipfile
from pathlib import Path

import pytest
from installs import PRIVATE_MOUNTS, ROOT, SMALLEST, Install, VirtualEnvironment, needs, works

from kernelcut.codegen.compile.backends import cuda_toolkit

TORCH_VERSION = "import torch; print(torch.__version__.partition('+')[0])"
VERSION = "import kernelcut; print(kernelcut.__version__)"
BUILT, ABSENT = "decode bf16 bf16 64", "decode bf16 bf16 128"
CAN_HIDE_NVCC = works(*PRIVATE_MOUNTS, "true")


def away_from_the_source(folder):
    install = Install(folder)
    shutil.rmtree(install.source)
    return install


def without_nvcc():
    """A command under which each nvcc of this machine is no program."""
    paths = {str(Path(path).resolve()) for path in cuda_toolkit._nvcc_paths()}
    script = 'until [ "$1" = -- ]; do mount --bind /dev/null "$1"; shift; done; shift; exec "$@"'
    return [*PRIVATE_MOUNTS, "sh", "-c", script, "sh", *paths, "--"]


def package_of(install):
    """Its files. An install that has these very ones needs no verifying of its own."""
    package = install.site / "kernelcut"
    files = (p for p in package.rglob("*") if p.is_file() and "__pycache__" not in p.parts)
    return {path.relative_to(package): hash(path.read_bytes()) for path in files}


def as_repository(install):
    repository = install.source.rename(install.folder / "repository")
    author = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], [*author, "commit", "--no-gpg-sign", "-m", "Add all"]):
        install.run("git", *command, cwd=repository)
    commit = install.run("git", "rev-parse", "HEAD", cwd=repository).strip()
    return f"git+{repository.as_uri()}@{commit}"


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    maker = Install(tmp_path_factory.mktemp("sdist"))
    build = "import sys, build_hooks; build_hooks.build_sdist(sys.argv[1])"
    maker.run(maker.python, "-c", build, maker.folder, cwd=maker.source)
    shutil.rmtree(maker.source)
    return next(maker.folder.glob("*.tar.gz"))


@pytest.fixture(scope="module")
def from_sdist(sdist, tmp_path_factory):
    install = away_from_the_source(tmp_path_factory.mktemp("from_sdist"))
    install.build(source=sdist, **SMALLEST)
    return install


@pytest.fixture(scope="module")
def wheel(sdist, tmp_path_factory):
    """Built in isolation, as by a user: with the declared requirements, and so without torch.
    Where the machine's nvcc can be hidden, it has CUDA kernels from the one that pip fetches."""
    maker = away_from_the_source(tmp_path_factory.mktemp("wheel"))
    del maker.environment["PIP_NO_BUILD_ISOLATION"]
    options = SMALLEST | ({"backends": "cpu,cuda", "archs": "8.0"} if CAN_HIDE_NVCC else {})
    variables = {f"KERNELCUT_{name.upper()}": value for name, value in options.items()}
    pip = [maker.python, "-m", "pip", "wheel", "--no-deps", "--no-cache-dir", sdist]
    maker.run(*(without_nvcc() if CAN_HIDE_NVCC else ()), *pip, env=variables)
    return next(maker.folder.glob("*.whl"))


@pytest.fixture(scope="module")
def from_wheel(wheel, tmp_path_factory):
    install = away_from_the_source(tmp_path_factory.mktemp("from_wheel"))
    install.build(source=wheel)
    return install


def test_an_sdist(sdist, from_sdist):
    assert "+" not in sdist.name
    from_sdist.verify()


def test_a_wheel_built_from_the_sdist(wheel, from_wheel):
    names = zipfile.ZipFile(wheel).namelist()
    assert "kernelcut/py.typed" in names
    assert {name.split("/")[0] for name in names if ".dist-info/" not in name} == {"kernelcut"}
    version = from_wheel.run(from_wheel.python, "-c", VERSION).strip()
    assert "+cpu." in version and wheel.name.startswith(f"kernelcut-{version}-")
    assert from_wheel.probe(BUILT)[1] == ["decode_cpu_bf16_bf16_bf16_d64"]


@needs(CAN_HIDE_NVCC, "user namespaces")
def test_a_machine_with_no_toolkit_builds_cuda_with_pypis(from_wheel):
    manifest, _ = from_wheel.probe()
    assert manifest["compilers"]["cuda"].startswith("NVIDIA 13.0.")
    assert "decode_sm80_bf16_bf16_bf16_d64" in {kernel["name"] for kernel in manifest["kernels"]}


@pytest.mark.parametrize(
    "variable",
    [
        pytest.param(
            name, marks=needs(os.environ.get(name), f"{name}, a Python with torch and pytest")
        )
        for name in ("KERNELCUT_TEST_OTHER_TORCH", "KERNELCUT_TEST_NEWEST_TORCH")
    ],
)
def test_the_same_wheel_under_another_torch(from_wheel, variable):
    other = os.environ[variable]
    versions = [
        from_wheel.run(python, "-c", TORCH_VERSION) for python in (from_wheel.python, other)
    ]
    assert versions[0] != versions[1]
    from_wheel.verify(python=other)
    # What inductor does with views of a cache differs by version.
    compiled = [ROOT / "tests/compat/test_kvcache.py", "-k", "inductor and inside"]
    log = from_wheel.run(other, "-m", "pytest", "-q", "-pno:cacheprovider", *compiled)
    assert "1 passed" in log


def test_a_miss_after_a_wheel_install_leaves_the_users_own_project_alone(from_wheel, tmp_path):
    (tmp_path / "pyproject.toml").write_text('[project]\nname = "theirs"\nversion = "1"\n')
    own = {"cwd": tmp_path, "env": {"KERNELCUT_CACHE": str(tmp_path / "added")}}
    _, (miss,) = from_wheel.probe(ABSENT, **own)
    _, add, _, rebuild = miss.splitlines()
    assert " path/to/kernelcut " in rebuild
    from_wheel.run("sh", "-c", add, **own)
    assert from_wheel.probe(ABSENT, **own)[1] == ["decode_cpu_bf16_bf16_bf16_d128"]


def test_a_git_url_gives_each_selection_that_is_asked_of_one_commit(from_sdist, tmp_path):
    install = VirtualEnvironment(tmp_path)
    url = as_repository(install)
    install.build(source=url, select="op=decode q=bf16 head_dim=128", backends="cpu")
    install.build(source=url, **SMALLEST)
    assert package_of(install) == package_of(from_sdist)


@needs(shutil.which("uv"), "uv")
@pytest.mark.parametrize("source", ["clone", "git URL"])
def test_uv_installs_and_runs_the_rebuild_of_a_miss(from_sdist, tmp_path, source):
    install = VirtualEnvironment(tmp_path)
    install.uv(install.source if source == "clone" else as_repository(install), **SMALLEST)
    assert package_of(install) == package_of(from_sdist)
    _, (miss,) = install.probe(ABSENT)
    rebuild = miss.splitlines()[-1].strip()
    assert rebuild.startswith("uv pip install")
    install.run("sh", "-c", f"{rebuild} --no-build-isolation")
    names = {kernel["name"] for kernel in install.probe()[0]["kernels"]}
    assert names >= {f"decode_cpu_bf16_bf16_bf16_d{dim}" for dim in (64, 128)}


def test_an_editable_install_follows_its_source(from_sdist, tmp_path):
    install = VirtualEnvironment(tmp_path)
    install.build("--editable", **SMALLEST)
    assert install.extension.read_bytes() == from_sdist.extension.read_bytes()
    assert install.probe(BUILT)[1] == ["decode_cpu_bf16_bf16_bf16_d64"]
    for package in ("python/kernelcut", "codegen"):
        with (install.source / package / "__init__.py").open("a") as file:
            file.write(f"EDITED = {package!r}\n")
    script = "import kernelcut.codegen; print(kernelcut.EDITED, kernelcut.codegen.EDITED)"
    assert install.run(install.python, "-c", script) == "python/kernelcut codegen\n"

    with (install.source / "csrc/common/attention_params.h").open("a") as file:
        file.write("// edited\n")
    refusal = install.run(install.script, "add", "q=fp16", succeeds=False)
    assert "attention_params.h has changed since kernelcut was built" in refusal
