"""Where the command installs from, and to. tests/build runs one."""

import json
import shlex
import site

import pytest

from codegen import pip_command

MANIFEST = {"selector": "q=bf16", "options": {"backends": ["cpu"], "archs": [], "fp8": "auto"}}


@pytest.fixture
def installed_from(tmp_path, monkeypatch):
    def command(origin):
        record = tmp_path / "kernelcut-0.1.0.dist-info"
        record.mkdir()
        (record / "direct_url.json").write_text(json.dumps(origin))
        monkeypatch.syspath_prepend(tmp_path)
        words = shlex.split(pip_command(MANIFEST, "q=fp16"))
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
        ({"url": "file:///kernelcut.whl", "archive_info": {}}, ["."]),
    ],
)
def test_it_installs_from_the_same_source(installed_from, monkeypatch, tmp_path, origin, source):
    monkeypatch.setattr(site, "getsitepackages", lambda: [str(tmp_path)])
    assert installed_from(origin) == source


def test_it_installs_to_the_same_folder(installed_from, tmp_path):
    assert installed_from({}) == ["--upgrade", "--target", str(tmp_path), "."]


def test_a_miss_on_a_gpu_adds_its_backend_and_arch():
    assert shlex.split(pip_command(MANIFEST, "", "cuda", "8.9"))[-3:] == [
        "-Ckernelcut.select=q=bf16",
        "-Ckernelcut.backends=cpu,cuda",
        "-Ckernelcut.archs=8.9",
    ]
