"""The smallest install grows to serve what it meets, and an upgrade starts afresh."""

import json

from installs import ROOT, Install


def added(install):
    return {kernel["name"] for kernel in install.probe()[0]["kernels"] if kernel.get("added")}


def test_a_minimal_install_runs_three_models_of_other_shapes(tmp_path):
    install = Install(tmp_path)
    install.build(config="minimal", backends="cpu")
    # Through the tests' compiler cache, which has these units from earlier runs of theirs.
    install.environment["CXX"] = str(ROOT / "tests/add/logging_compiler")
    log = install.run(
        install.python,
        ROOT / "tests/packaging/three_models.py",
        "cpu",
        env={"KERNELCUT_FALLBACK": "build", "MAX_JOBS": "2"},
    )
    assert log.count("kernelcut: compiling") == 3
    shapes = ("fp16_fp16_fp16_d64", "bf16_bf16_bf16_d96", "bf16_bf16_bf16_d256")
    kernels = {f"{op}_cpu_{shape}" for op in ("prefill", "decode") for shape in shapes}
    assert added(install) == kernels

    # An upgrade whose extension is the same, but whose kernels differ.
    with (install.site / "kernelcut/csrc/cpu/attention/decode.h").open("a") as header:
        header.write("// a later release\n")
    assert added(install) == set()
    (tmp_path / "config.json").write_text(json.dumps({"head_dim": 64, "dtype": "float16"}))
    install.run(install.script, "add", "--model", tmp_path / "config.json")
    assert added(install) == {name for name in kernels if "fp16" in name}
