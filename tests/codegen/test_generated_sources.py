import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture
def generate(cli, tmp_path):
    def run(select, folder="out", **options):
        status, _, err = cli("generate", out=tmp_path / folder, select=select, **options)
        assert status == 0, err
        return tmp_path / folder

    return run


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_the_same_selection_gives_the_same_bytes(tmp_path):
    for seed in "12":
        command = ["generate", "--select=q=* head_dim=*", "--fp8=on", f"--out={tmp_path / seed}"]
        environment = {**os.environ, "PYTHONHASHSEED": seed}
        subprocess.run(
            [sys.executable, "-m", "codegen", *command], cwd=ROOT, env=environment, check=True
        )
    units = [path for path in (tmp_path / "1").iterdir() if path.suffix in (".cpp", ".cu")]
    launchers = re.findall(r"^void (?:prefill|decode)_", "".join(map(Path.read_text, units)), re.M)
    mla = 2 * 10 + 8  # an FP8 decode has a second kernel, for few rows
    assert len(launchers) == 2 * 6 * (11 + 10 + 10) + mla
    assert files(tmp_path / "1") == files(tmp_path / "2")


def test_only_what_changed_is_written(generate):
    folder = generate("q=bf16 head_dim=64", backends="cpu")
    for path in folder.iterdir():
        os.utime(path, (0, 0))

    def written(select):
        return {p.name for p in generate(select, backends="cpu").iterdir() if p.stat().st_mtime}

    assert written("q=bf16 head_dim=64") == set()
    assert written("q=bf16 head_dim=64; op=decode q=bf16 head_dim=192/128") == {
        "decode_cpu_bf16_bf16_bf16_d192v128.cpp",
        "kernelcut_tables.cpp",
        "sources.cmake",
    }


def test_a_kept_folder_ends_up_as_a_clean_one_and_keeps_foreign_files(generate):
    kept = generate("head_dim=*")
    (kept / "notes.cpp").write_text("// mine")
    (kept / "attention_sm80_bf16_bf16_bf16_64.cu").write_text("// cut sho")
    narrow = "q=bf16 head_dim=64"
    assert files(generate(narrow)) == {**files(generate(narrow, "clean")), "notes.cpp": b"// mine"}


def test_the_gpu_kernels_of_a_point_share_a_unit(generate):
    folder = generate("q=bf16 head_dim=128", archs="9.0")
    shared = {
        path.name: re.findall(r"void (\w+)_sm90", path.read_text()) for path in folder.glob("*.cu")
    }
    assert shared == {
        "attention_sm90_bf16_bf16_bf16_128.cu": ["prefill", "decode"],
        "builtin_sm90.cu": ["cache", "merge", "plan"],
    }


def test_each_implementation_gets_its_own_gencode_flags(generate):
    script = (generate("op=decode q=bf16", archs="8.0;8.9;9.0+PTX") / "sources.cmake").read_text()
    sm80, sm90 = map(str.split, re.findall(r"COMPILE_OPTIONS (.*)\)", script))
    assert sm80 == [
        "-gencode=arch=compute_80,code=sm_80",
        "-gencode=arch=compute_89,code=sm_89",
        "-gencode=arch=compute_80,code=compute_80",
    ]
    assert sm90 == ["-gencode=arch=compute_90a,code=sm_90a"]


def test_planning_imports_neither_torch_nor_jinja():
    script = (
        "import sys; from codegen.cli import main; main(['plan']);"
        "print({'torch', 'jinja2'} & set(sys.modules))"
    )
    out = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True)
    assert out.splitlines()[-1] == "set()"
