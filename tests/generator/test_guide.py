"""The declaration and the template of docs/extending.md, as a reader would save them."""

import re
from pathlib import Path

from libraries import kernels

from kernelcut.codegen import generate

GUIDE = (Path(__file__).parents[2] / "docs/extending.md").read_text()


def test_the_declaration_gives_the_kernels_of_the_script(tmp_path):
    for name, text in re.findall(r"Save this as `(.*)`:\n\n```\w+\n((?s:.*?))```", GUIDE):
        (tmp_path / name).write_text(text)
    options = {"select": "dtype=*", "backends": "cuda", "archs": "8.0;9.0"}
    sources = generate(tmp_path / "kernels.py", tmp_path / "out", **options)
    assert f"The plan has {len(kernels(sources))} kernels" in GUIDE
    assert "run<FP8, 256, true, true>(p)" in sources[-2].path.read_text()
