"""Where the command installs from, and to. tests/build runs one."""

import json
import shlex
import site
import sys

import pytest

from kernelcut.codegen import pip_command

MANIFEST = {
    "library": "kernelcut",
    "kept": {},
    "selector": "q=bf16",
    "options": {"backends": ["cpu"], "archs": [], "fp8": "auto"},
}


@pytest.fixture
def command_with(tmp_path, monkeypatch):
    """The command's words, given the files of the install's record, and the version of pip."""

    def command(files, pip="24.0"):
        files = {f"kernelcut-0.1.0.dist-info/{name}": text for name, text in files.items()}
        files[f"pip-{pip}.dist-info/METADATA"] = f"Name: pip\nVersion: {pip}\n"
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.syspath_prepend(tmp_path)
        return shlex.split(pip_command(MANIFEST, "q=fp16"))

    return command


@pytest.fixture
def installed_from(command_with):
    def command(origin):
        words = command_with({"direct_url.json": json.dumps(origin)})
        return [word for word in words[words.index("--no-cache-dir") + 1 :] if word[:2] != "-C"]

    return command


@pytest.mark.parametrize(
    ("origin", "source"),
    [
        ({"url": "file:///src/kernel%20cut", "dir_info": {}}, ["file:///src/kernel%20cut"]),
        ({"url": "file:///src", "dir_info": {"editable": True}}, ["--editable", "file:///src"]),
        (
            {"url": "file:///src", "vcs_info": {"vcs": "git", "commit_id": "abc123"}},
            ["git+file:///src@abc123"],
        ),
        ({"url": "file:///kernelcut.tar.gz", "archive_info": {}}, ["file:///kernelcut.tar.gz"]),
        ({"url": "file:///kernelcut.whl", "archive_info": {}}, ["path/to/kernelcut"]),
        (
            {
                "url": "file:///src",
                "vcs_info": {"vcs": "git", "commit_id": "abc"},
                "subdirectory": "a/b",
            },
            ["git+file:///src@abc#subdirectory=a/b"],
        ),
    ],
)
def test_it_installs_from_the_same_source(installed_from, monkeypatch, tmp_path, origin, source):
    monkeypatch.setattr(site, "getsitepackages", lambda: [str(tmp_path)])
    assert installed_from(origin) == source


def test_it_installs_to_the_same_folder(installed_from, tmp_path):
    assert installed_from({}) == ["--upgrade", "--target", str(tmp_path), "path/to/kernelcut"]


def test_a_miss_on_a_gpu_adds_its_backend_and_arch():
    assert shlex.split(pip_command(MANIFEST, "", "cuda", "8.9"))[-3:] == [
        "-Ckernelcut.select=q=bf16",
        "-Ckernelcut.backends=cpu,cuda",
        "-Ckernelcut.archs=8.9",
    ]


def test_an_install_by_uv_is_rebuilt_by_uv(command_with):
    words = command_with({"INSTALLER": "uv"})
    assert words[:5] == ["uv", "pip", "install", "--python", sys.executable]
    assert "--no-cache" in words


def test_an_old_pip_gets_the_long_option(command_with):
    words = command_with({"INSTALLER": "pip\n"}, pip="23.0.1")
    assert words[-1] == "--config-settings=kernelcut.backends=cpu"


def test_a_backend_that_ignores_pips_settings_gets_variables(command_with):
    words = command_with({"WHEEL": "Wheel-Version: 1.0\nGenerator: setuptools (80.9.0)\n"})
    assert words[:3] == ["env", "KERNELCUT_SELECT=q=bf16; q=fp16", "KERNELCUT_BACKENDS=cpu"]
    assert not [word for word in words if word.startswith("-C")]
