import json

import pytest

from kernelcut.codegen.cli import main

PREFILL = """\
# headsize,paged,causal,local,sink,lse
128,true,true,false,false,false
128,true,false,false,false,false  # the same, but for a flag
64,false,true,false,false,true

96
"""
DECODE = """\
8,128,64,false,false,false
16,128,64,false,false,false
8,128,32
8,128,32
8,120,32
"""


@pytest.fixture
def saved(tmp_path):
    def save(text, name="mine.conf"):
        (tmp_path / name).write_bytes(text.encode())
        return tmp_path / name

    return save


@pytest.fixture
def imported(command):
    def run(*files):
        status, out, err = command("import-conf", *files, "--json")
        assert (status, err) == (0, "")
        return json.loads(out)

    return run


def shapes(result):
    return {(p["op"], p["head_dim"][0], p["page"]) for p in result["requested"]}


@pytest.mark.parametrize(
    "as_saved",
    [
        str,
        str.upper,
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace(",", " , ").replace("\n", ",\t\n  ").rstrip(),
    ],
)
def test_both_kinds_of_line(imported, saved, as_saved):
    result = imported(saved(as_saved(PREFILL + DECODE)))
    assert shapes(result) == {
        *(("prefill", 128, 16), ("prefill", 64, None), ("prefill", 96, None), ("prefill", 96, 16)),
        *(("decode", 128, 64), ("decode", 128, 32), ("decode", 120, 32)),
        *(("decode", 64, None), ("decode", 96, None), ("decode", 96, 16)),  # for short prompts
    }
    assert {(p["q"], p["kv"], p["o"]) for p in result["requested"]} == {
        (q, kv, q) for q in ("fp16", "bf16") for kv in (q, "e4m3", "e5m2")
    }


def test_head_size_576_is_mla(imported, saved):
    requested = imported(saved("16,576,64"))["requested"]
    assert {(p["op"], *p["head_dim"]) for p in requested} == {("decode", 576, 512)}


def test_a_prefill_line_serves_short_prompts_and_a_narrower_v(imported, saved):
    requested = imported(saved("192,true,true,false,false,false\n8,128,64"))["requested"]
    wanted = {(op, 192, v) for op in ("prefill", "decode") for v in (192, 128)}
    assert {(p["op"], *p["head_dim"]) for p in requested} == {*wanted, ("decode", 128, 128)}


def test_the_report_accounts_for_every_entry(imported, saved):
    result = imported(saved(DECODE))
    assert result["entries"] == 5
    assert {fold["rule"]: fold["count"] for fold in result["folded"]} == {
        "repeated": 1,
        "qgroup-at-run-time": 1,
        "head-dim-tile": 1,
        "page-at-run-time": 1,
    }
    assert "Entries: 5, of which 4 folded away" in result["toml"]
    assert imported(saved(PREFILL))["folded"][0]["rule"] == "flags-at-run-time"


@pytest.mark.parametrize(
    ("name", "ops"),
    [
        ("chunk_prefill_full.conf", {"prefill", "decode"}),
        ("PAGED_DECODE_full.conf", {"decode"}),
        ("full.conf", {"prefill", "decode"}),
    ],
)
def test_all_takes_its_op_from_the_name_of_the_file(imported, saved, name, ops):
    found = shapes(imported(saved("All # of them", name)))
    assert {op for op, _, _ in found} == ops
    assert {size for _, size, _ in found} == {64, 96, 128, 192, 256, 512, 576}


def test_the_file_plans_what_was_imported(command, imported, saved, tmp_path):
    files = saved(PREFILL, "chunk_prefill_a.conf"), saved(DECODE, "paged_decode_a.conf")
    output = tmp_path / "kernels.toml"
    assert "folded away" in command("import-conf", *files, "-o", output)[1]
    assert output.read_text() == command("import-conf", *files)[1]
    assert "# chunk_prefill_a.conf:2,3\n" in output.read_text()
    _, out, err = command("plan", "--json", "--backends=cpu", "--config", output)
    assert (json.loads(out)["requested"], err) == (imported(*files)["requested"], "")

    output.write_text("# mine")
    assert command("import-conf", *files, "-o", output)[0] == 2
    assert output.read_text() == "# mine"


@pytest.mark.parametrize(
    ("name", "line", "message"),
    [
        ("a.conf", "128,ture,true,false,false,false", "paged flag 'ture' (did you mean true?)"),
        ("a.conf", "8,128,64,false,flase,false", "local flag 'flase' (did you mean false?)"),
        ("a.conf", "al", "did you mean all?"),
        ("a.conf", "8,128", "a decode line is qgroup,headsize,pagesize[,causal,local,sink]"),
        ("a.conf", "8;128;64", "headsize must be a positive integer, got '8;128;64'"),
        ("a.conf", "8,128,0", "pagesize must be a positive integer"),
        ("a.conf", "8,100,16", "head_dim must be a multiple of 8"),
        ("paged_decode_a.conf", "128", "a decode line is"),
        ("chunk_prefill_a.conf", "8,128,64,false,false,false", "unknown paged flag '128'"),
    ],
)
def test_a_mistake_gets_its_file_and_line(command, saved, name, line, message):
    path = saved(f"# a comment\r\n\r\n{line}\r\n", name)
    status, out, err = command("import-conf", path)
    assert (status, out) == (2, "")
    assert err.startswith(f"error: {path}:3: ")
    assert message in err


def test_it_works_in_a_clone_with_nothing_installed(command, saved, capsys):
    assert main(["import-conf", str(saved(DECODE))]) == 0
    assert capsys.readouterr().out == command("import-conf", saved(DECODE))[1]


def test_a_file_that_selects_nothing(command, saved, tmp_path):
    assert "no line selects a kernel" in command("import-conf", saved("# 128\n"))[2]
    assert "cannot read" in command("import-conf", tmp_path / "absent.conf")[2]
