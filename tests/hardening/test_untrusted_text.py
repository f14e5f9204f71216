"""Text from a selector, a path or a config never becomes C++, CMake, Jinja or shell code."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from installs import SMALLEST, Install

from kernelcut.codegen import pip_command
from kernelcut.codegen.cli import main

# Each ends a string or a comment of one language. What follows would fail, or make a file.
TEXTS = {
    "c++": '\\" ??" )" \\\\"\n#error ran',
    "cmake": '\\")]] ]=] ]==] ${CMAKE_COMMAND} $ENV{HOME};\nmessage(FATAL_ERROR ran) #',
    "jinja": "{{ 1 % 0 }} {% ran %}",
    "shell": "' \" $(touch ran) `touch ran`; touch ran & * ~ !! é",
}
ADJACENT_STRINGS = re.compile(r'("([^"\\]|\\.)*"\s*)+')
each_text = pytest.mark.parametrize("text", TEXTS.values(), ids=TEXTS)


@pytest.fixture(autouse=True)
def no_build_options(monkeypatch):
    for name in list(os.environ):
        if name.startswith("KERNELCUT_"):
            monkeypatch.delenv(name)


def generate(folder, **options):
    """The generated files by name, or None if the options are refused."""
    flags = [f"--{name}={value}" for name, value in {"backends": "cpu", **options}.items()]
    if main(["generate", f"--out={folder}", *flags]):
        assert not folder.exists()
        return None
    return {path.name: path.read_text() for path in folder.iterdir()}


def sources_that_hold(text, folder):
    """A model config and a kernels.toml, with the text in their paths and their contents."""
    folder = folder / text
    folder.mkdir()
    names = {"model_type": text, "_name_or_path": text, "architectures": [text]}
    shape = {"head_dim": 64, "num_attention_heads": 4, "dtype": "bfloat16"}
    (folder / "config.json").write_text(
        json.dumps({**names, f"{text}_config": names | shape, **shape})
    )
    comments = "".join(f"# {line}\n" for line in text.splitlines())
    (folder / "kernels.toml").write_text(f'{comments}schema = 1\nselect = "{SMALLEST["select"]}"\n')
    return {"model": folder / "config.json", "config": folder / "kernels.toml"}


@each_text
@pytest.mark.parametrize("start", ["", "q=", "q=bf16 ", "head_dim=64", "!page=", "op=decode; "])
def test_a_selector_is_refused(tmp_path, start, text):
    assert generate(tmp_path / "out", select=start + text) is None


@each_text
@pytest.mark.parametrize("field", ["head_dim", "dtype"])
def test_a_value_in_a_model_config_is_refused(tmp_path, field, text):
    (tmp_path / "config.json").write_text(json.dumps({"head_dim": 64, field: text}))
    assert generate(tmp_path / "out", model=tmp_path) is None


@each_text
def test_paths_and_names_reach_nothing_but_strings(tmp_path, monkeypatch, text):
    monkeypatch.setenv("MAX_JOBS", "1")

    def code(out, text):
        options = {**sources_that_hold(text, tmp_path), "cxx-version": text}
        files = generate(tmp_path / out, **options)
        return {name: ADJACENT_STRINGS.sub('""', source) for name, source in files.items()}

    assert code("hostile", text) == code("harmless", "plain")


@each_text
def test_cmake_reads_paths_as_they_are(tmp_path, text):
    config = sources_that_hold(text, tmp_path)["config"]
    nvcc = config.with_name("nvcc")
    nvcc.write_text("#!/bin/sh\n[ $1 = --version ] && echo V13.0.1 || echo compute_90")
    nvcc.chmod(0o755)
    assert generate(tmp_path / "out", backends="cuda", archs="9.0", nvcc=nvcc, config=config)
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.24)\nproject(reader NONE)\ninclude(out/sources.cmake)\n"
        'file(WRITE inputs ";${generated_inputs};")\n'
        'file(WRITE compiler "${generated_cuda_compiler}")\n'
    )
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run([shutil.which("cmake", path=path), "-S.", "-Bbuild"], cwd=tmp_path, check=True)
    assert f";{config};" in (tmp_path / "inputs").read_text()
    assert (tmp_path / "compiler").read_text() == str(nvcc)


@each_text
def test_the_shell_reads_the_pip_command_as_words(tmp_path, monkeypatch, text):
    folder = tmp_path / text
    record = folder / "kernelcut-0.dist-info"
    record.mkdir(parents=True)
    (record / "direct_url.json").write_text(json.dumps({"url": f"file:///{text}"}))
    python = folder / "python"
    python.write_text("#!/bin/sh\nprintf '%s\\0' \"$@\"\n")
    python.chmod(0o755)
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setattr(sys, "executable", str(python))

    manifest = {"selector": text, "options": {"backends": ["cpu"], "archs": [text]}}
    command = pip_command({"library": "kernelcut", "kept": {}, **manifest}, "q=fp16")
    words = subprocess.check_output(["bash", "-c", command], cwd=tmp_path, text=True).split("\0")
    select, archs = f"-Ckernelcut.select={text}; q=fp16", f"-Ckernelcut.archs={text}"
    assert {str(folder), f"file:///{text}", select, archs} <= set(words)
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_a_real_build_keeps_such_a_path_as_text(tmp_path):
    install = Install(tmp_path)
    sources = sources_that_hold(" ".join(TEXTS.values()).replace("\n", " "), tmp_path)
    install.build(**sources, backends="cpu")
    manifest, (miss,) = install.probe("decode bf16 bf16 128")
    assert {name: manifest["options"][name] for name in sources} == {
        name: str(path) for name, path in sources.items()
    }
    assert "touch" not in miss
    assert not list(tmp_path.rglob("ran"))
