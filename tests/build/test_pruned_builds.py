"""A build holds what was selected, and says how to add the rest."""

import re

import pytest

MISS = "pip install"


@pytest.fixture(scope="module")
def install(new_install):
    """Shared, so that each build compiles only what is new. Each test makes the one it needs."""
    return new_install()


def names(manifest):
    return {kernel["name"] for kernel in manifest["kernels"]}


@pytest.mark.parametrize(
    ("select", "built", "absent"),
    [
        ("op=decode q=bf16", "decode bf16 bf16 128", "prefill bf16 bf16 128"),
        ("q=bf16 head_dim=64", "prefill bf16 bf16 64", "decode bf16 bf16 128"),
        ("q=e5m2 head_dim=64", "prefill e5m2 e5m2 64", "prefill bf16 bf16 64"),
    ],
    ids=["only decode", "only one head dim", "only FP8"],
)
def test_a_pruned_build_links_and_raises_for_the_rest(install, select, built, absent):
    install.build(select=select, backends="cpu")
    assert "kernelcut" not in install.run("nm", "--dynamic", "--undefined-only", install.extension)
    manifest, (served, miss) = install.probe(built, absent)
    assert served in names(manifest)
    assert MISS in miss
    in_binary = re.findall(rb"(?:prefill|decode)_cpu_\w+?_d\d+", install.extension.read_bytes())
    assert {name.decode() for name in in_binary} == names(manifest)


def test_the_errors_own_command_adds_the_kernel_and_keeps_the_others(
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


def test_options_are_cmake_variables_too(install):
    selector = "op=decode q=bf16 head_dim=64; op=prefill q=bf16 head_dim=64 page=1"
    install.build(f"-Ccmake.define.KERNELCUT_SELECT={selector}", backends="cpu")
    assert install.probe()[0]["options"]["select"] == selector


def test_a_bad_option_stops_the_build_with_its_cause(install):
    log = install.build(select="q=fp16 kv=bf16", backends="cpu", succeeds=False)
    assert "yields no kernel: rule kv-dtype" in log
