"""Each way to get kernelcut installs outside the checkout and passes ``kernelcut verify``."""

import os
import shutil
import zipfile

import pytest
from installs import ROOT, SMALLEST, Install, VirtualEnvironment, needs

OTHER_PYTHON = os.environ.get("KERNELCUT_TEST_OTHER_TORCH")
TORCH_VERSION = "import torch; print(torch.__version__.partition('+')[0])"


def away_from_the_source(folder):
    install = Install(folder)
    shutil.rmtree(install.source)
    return install


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    maker = Install(tmp_path_factory.mktemp("sdist"))
    build = "import sys, scikit_build_core.build as backend; backend.build_sdist(sys.argv[1])"
    maker.run(maker.python, "-c", build, maker.folder, cwd=maker.source)
    shutil.rmtree(maker.source)
    return next(maker.folder.glob("*.tar.gz"))


@pytest.fixture(scope="module")
def wheel(sdist, tmp_path_factory):
    """Built in isolation, as by a user: with the declared requirements, and so without torch."""
    maker = away_from_the_source(tmp_path_factory.mktemp("wheel"))
    del maker.environment["PIP_NO_BUILD_ISOLATION"]
    options = {f"KERNELCUT_{name.upper()}": value for name, value in SMALLEST.items()}
    maker.run(maker.python, "-m", "pip", "wheel", "--no-deps", "--no-cache-dir", sdist, env=options)
    return next(maker.folder.glob("*.whl"))


@pytest.fixture(scope="module")
def from_wheel(wheel, tmp_path_factory):
    install = away_from_the_source(tmp_path_factory.mktemp("from_wheel"))
    install.build(source=wheel)
    return install


def test_an_sdist(sdist, tmp_path):
    install = away_from_the_source(tmp_path)
    install.build(source=sdist, **SMALLEST)
    install.verify()


def test_a_wheel_built_from_the_sdist(wheel, from_wheel):
    names = zipfile.ZipFile(wheel).namelist()
    assert "kernelcut/py.typed" in names
    assert {name.split("/")[0] for name in names if ".dist-info/" not in name} == {"kernelcut"}
    from_wheel.verify()


@needs(OTHER_PYTHON, "KERNELCUT_TEST_OTHER_TORCH, a Python with another torch and pytest")
def test_the_same_wheel_under_another_torch(from_wheel):
    versions = [
        from_wheel.run(python, "-c", TORCH_VERSION) for python in (from_wheel.python, OTHER_PYTHON)
    ]
    assert versions[0] != versions[1]
    from_wheel.verify(python=OTHER_PYTHON)
    # What inductor does with views of a cache differs by version.
    compiled = [ROOT / "tests/compat/test_kvcache.py", "-k", "inductor and inside"]
    log = from_wheel.run(OTHER_PYTHON, "-m", "pytest", "-q", "-pno:cacheprovider", *compiled)
    assert "1 passed" in log


def test_a_git_url(tmp_path):
    install = Install(tmp_path)
    repository = install.source.rename(tmp_path / "repository")
    author = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], [*author, "commit", "--no-gpg-sign", "-m", "Add all"]):
        install.run("git", *command, cwd=repository)
    install.build(source=f"git+{repository.as_uri()}", **SMALLEST)
    shutil.rmtree(repository)
    install.verify()


def test_an_editable_install_follows_its_source(tmp_path):
    install = VirtualEnvironment(tmp_path)
    install.build("--editable", **SMALLEST)
    install.verify()
    for package in ("python/kernelcut", "codegen"):
        with (install.source / package / "__init__.py").open("a") as file:
            file.write(f"EDITED = {package!r}\n")
    script = "import kernelcut.codegen; print(kernelcut.EDITED, kernelcut.codegen.EDITED)"
    assert install.run(install.python, "-c", script) == "python/kernelcut codegen\n"
