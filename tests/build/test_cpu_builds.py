import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
MISS = "pip install"


@pytest.fixture(scope="module")
def install(new_install):
    """Shared, so that the binding is compiled once. Each test makes the build that it needs."""
    return new_install()


def names(manifest):
    return {kernel["name"] for kernel in manifest["kernels"]}


def names_in_binary(install):
    found = re.findall(rb"(?:prefill|decode)_cpu_\w+?_d\d+", install.extension.read_bytes())
    return {name.decode() for name in found}


def test_a_pruned_build_raises_for_the_rest_and_its_command_adds_them(
    install, tmp_path, monkeypatch
):
    config = tmp_path / "config.json"
    config.write_text('{"head_dim": 80, "torch_dtype": "bfloat16"}')
    # These stay set, as they would in the user's shell.
    monkeypatch.setitem(install.environment, "KERNELCUT_FP8", "off")
    monkeypatch.setitem(install.environment, "KERNELCUT_SELECT", "!op=prefill")
    install.build(model=config, backends="cpu")
    config.unlink()

    built, wanted = "decode bf16 bf16 80", "prefill fp16 e4m3 128"
    absent = ["prefill bf16 bf16 80", "decode bf16 bf16 64", "decode bf16 bf16 104", wanted]
    manifest, (served, *misses) = install.probe(built, *absent)
    assert names(manifest) == {served} == {"decode_cpu_bf16_bf16_bf16_d96"}
    assert all(MISS in message for message in misses)

    install.run("sh", "-c", misses[-1].splitlines()[-1])
    manifest, outcomes = install.probe(built, wanted)
    assert outcomes == [served, "prefill_cpu_fp16_e4m3_fp16_d128"]
    assert names(manifest) == {*outcomes, "decode_cpu_fp16_e4m3_fp16_d128"}


def test_a_narrowed_build_equals_a_clean_one_from_the_sdist(install, new_install, tmp_path):
    only_fp8 = {"select": "op=prefill q=e5m2 head_dim=64", "backends": "cpu"}
    install.build(select="q=bf16,e5m2 head_dim=64", backends="cpu", fp8="on")
    log = install.build(**only_fp8)
    assert re.findall(r"Building CXX object \S+/(\S+)", log) == ["kernelcut_tables.cpp.o"]

    make_sdist = f"from scikit_build_core.build import build_sdist; build_sdist({str(tmp_path)!r})"
    subprocess.run([sys.executable, "-c", make_sdist], cwd=ROOT, check=True)
    clean = new_install()
    clean.build(source=next(tmp_path.glob("*.tar.gz")), **only_fp8)

    calls = ["prefill e5m2 e5m2 64", "prefill bf16 bf16 64"]
    manifest, (served, miss) = install.probe(*calls)
    assert served == "prefill_cpu_e5m2_e5m2_bf16_d64"
    assert MISS in miss
    assert clean.probe()[0] == manifest
    assert names_in_binary(install) == names_in_binary(clean) == {served}


def test_options_are_cmake_variables_too(install):
    selector = "op=decode q=bf16 head_dim=64; op=prefill q=bf16 head_dim=64 page=1"
    install.build(f"-Ccmake.define.KERNELCUT_SELECT={selector}", backends="cpu")
    assert install.probe()[0]["options"]["select"] == selector


def test_a_bad_option_stops_the_build_with_its_cause(install):
    log = install.build(select="q=fp16 kv=bf16", backends="cpu", succeeds=False)
    assert "yields no kernel: rule kv-dtype" in log
