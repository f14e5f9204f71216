"""Runs the README's ``sh`` and ``python`` blocks in order, as a new user would."""

import re
import shlex

from installs import ROOT, VirtualEnvironment

BLOCKS = re.findall(r"^```(sh|python)\n(.*?)^```", (ROOT / "README.md").read_text(), re.M | re.S)


def runs_the_tests(code):
    return re.search(r"\bpytest\b", code)


def test_every_block_runs(tmp_path):
    user = VirtualEnvironment(tmp_path)
    user.environment["KERNELCUT_BACKENDS"] = "cpu"  # tests/build compiles the CUDA kernels
    for language, code in BLOCKS:
        if not runs_the_tests(code):
            interpreter = ["bash", "-eo", "pipefail"] if language == "sh" else ["python"]
            user.run(*interpreter, "-c", code, cwd=user.source)
    assert user.probe()[0]["kernels"]


def test_ci_runs_the_block_that_runs_the_tests():
    def build_options(script):
        return {word for word in shlex.split(script, comments=True) if word.startswith("-C")}

    (block,) = (code for _, code in BLOCKS if runs_the_tests(code))
    assert build_options(block) == build_options((ROOT / ".ci/run").read_text())
