"""What the recorder does to a file. test_recorded_workload.py runs it under real calls."""

import signal
import subprocess
import sys
import time

import pytest

from kernelcut._runtime.recording import record
from kernelcut.codegen.select import config

DECODE = "op=decode q=bf16 kv=bf16 o=bf16 head_dim=128 page=16"
PREFILL = "op=prefill q=fp16 kv=e4m3 o=fp16 head_dim=192/128 page=none"

WRITER = """
import sys
from kernelcut._runtime.recording import record
for page in range(int(sys.argv[2]), int(sys.argv[3])):
    record(sys.argv[1], f"op=decode head_dim=64 page={page}", "cpu", None)
"""


@pytest.fixture
def file(tmp_path):
    return tmp_path / "kernels.toml"


def options(file):
    return config.tomllib.loads(file.read_bytes().decode("utf-8-sig"))


def writer(file, first, last):
    return subprocess.Popen([sys.executable, "-c", WRITER, file, str(first), str(last)])


def test_a_new_file_holds_each_use_once(file):
    for _ in range(2):
        record(str(file), DECODE, "cpu", None)
        record(str(file), PREFILL, "cuda", "9.0")
        record(str(file), PREFILL, "cuda", "8.9")
    assert options(file) == {
        "schema": 1,
        "select": [DECODE, PREFILL],
        "backends": ["cpu", "cuda"],
        "archs": ["9.0", "8.9"],
    }
    assert list(file.parent.iterdir()) == [file]


@pytest.mark.parametrize(
    ("value", "terms"),
    [
        ('"q=fp16"  # mine', ["q=fp16"]),
        ("'''\nq=fp16; # ]\n'''", ["q=fp16; # ]\n"]),
        ("[]", []),
        ('["q=fp16"]  # mine', ["q=fp16"]),
        ('[  # mine\n  "q=fp16"  # no comma, ]\n  # "q=bf16",\n]', ["q=fp16"]),
        ('[\n  "q=fp16",  # mine\n  "q=bf16",\n]', ["q=fp16", "q=bf16"]),
    ],
)
@pytest.mark.parametrize(("bom", "newline"), [("", "\n"), ("\ufeff", "\r\n")])
def test_a_written_file_keeps_all_that_it_held(file, value, terms, bom, newline):
    text = bom + f'Select = {value}\n# für später\nfp8 = "on"'.replace("\n", newline)
    file.write_bytes(text.encode())
    record(str(file), DECODE, "cuda", "9.0")

    assert options(file) == {"Select": [*terms, DECODE], "fp8": "on"}
    after = file.read_bytes().decode()
    remaining = iter(after)
    assert all(character in remaining for character in text)
    assert after.count("\n") == after.count(newline)


def test_listed_backends_and_archs_grow(file):
    file.write_text('backends = "CUDA"\narchs = "Hopper"')
    record(str(file), DECODE, "cuda", "9.0")
    assert options(file) == {"backends": "CUDA", "archs": "Hopper", "select": [DECODE]}
    record(str(file), DECODE, "cuda", "8.0")
    record(str(file), DECODE, "cpu", None)
    assert options(file)["backends"] == ["CUDA", "cpu"]
    assert options(file)["archs"] == ["Hopper", "8.0"]


def test_a_link_and_a_mode_survive(file, tmp_path):
    file.touch(0o600)
    (tmp_path / "link.toml").symlink_to(file)
    record(str(tmp_path / "link.toml"), DECODE, "cpu", None)
    assert options(file)["select"] == [DECODE]
    assert file.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("text", ["select = [", '[project]\nname = "other"', "schema = 2"])
def test_another_kind_of_file_is_left_alone(file, text):
    file.write_text(text)
    with pytest.raises(ValueError, match=r"KERNELCUT_RECORD.*kernels.toml:1"):
        record(str(file), DECODE, "cpu", None)
    assert file.read_text() == text


def test_processes_share_a_file(file):
    writers = [writer(file, first, first + 20) for first in (1, 11, 21, 31)]
    assert [process.wait() for process in writers] == [0] * 4
    pages = [int(term.rpartition("=")[2]) for term in options(file)["select"]]
    assert sorted(pages) == list(range(1, 51))


def test_a_killed_process_leaves_a_valid_file_and_no_lock(file):
    record(str(file), DECODE, "cpu", None)
    for attempt in range(4):
        size = file.stat().st_size
        process = writer(file, 1000 * attempt + 1, 1000 * (attempt + 1))
        while file.stat().st_size == size and process.poll() is None:
            time.sleep(0.003)
        process.kill()
        assert process.wait() == -signal.SIGKILL
        assert options(file)["select"][0] == DECODE
    record(str(file), PREFILL, "cpu", None)
    assert options(file)["select"][-1] == PREFILL


def test_a_use_that_the_file_excludes_gets_a_warning(file):
    file.write_text('select = [\n"q=bf16",\n"!kv=e4m3"]')
    with pytest.warns(RuntimeWarning, match=f"kernels.toml:3: .* excludes {PREFILL}"):
        record(str(file), PREFILL, "cpu", None)
