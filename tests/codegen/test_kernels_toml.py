import os

import pytest

FILE = """\
# Two terms.
schema = 1
select = [
  "q=bf16 head_dim=128",  # "not a term"
  'op=decode q=fp16 head_dim=64 page=32',
]
backends = ["cpu", "cuda"]
archs = ["8.9", "9.0"]
fp8 = "off"
"""
FLAGS = {
    "select": "q=bf16 head_dim=128; op=decode q=fp16 head_dim=64 page=32",
    "backends": "cpu,cuda",
    "archs": "8.9;9.0",
    "fp8": "off",
}


@pytest.fixture
def saved(tmp_path):
    def save(text, name="kernels.toml"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return save


def build(plan):
    return plan["requested"], plan["kernels"], plan["targets"], plan["options"]["fp8"]


def head_dims(plan):
    return {point["head_dim"][0] for point in plan["requested"]}


@pytest.mark.parametrize(
    "text",
    [
        FILE,
        "\ufeff" + FILE.replace("\n", "\r\n"),
        FILE.upper(),
        FILE.replace("schema = 1\n", "").replace('"off"', "false"),
        FILE.replace('["8.9", "9.0"]', "[8.9, 9.0]").replace('["cpu", "cuda"]', '"cpu, cuda"'),
        "".join(f'"{name}" = """\n{value}\n"""\n' for name, value in FLAGS.items()),
    ],
)
def test_a_file_means_what_the_flags_do(plan, saved, text):
    assert build(plan(config=saved(text))) == build(plan(**FLAGS))


def test_flags_and_variables_override_the_file_and_sources_add_up(plan, saved, monkeypatch):
    monkeypatch.setenv("KERNELCUT_CONFIG", str(saved(FILE)))
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.0")
    assert plan()["options"]["archs"] == ["8.9", "9.0"]
    monkeypatch.setenv("KERNELCUT_ARCHS", "8.6")
    assert plan()["options"]["archs"] == ["8.6"]
    result = plan("head_dim=96; !head_dim=64", archs="9.0", fp8="auto")
    assert (result["options"]["archs"], result["options"]["fp8"]) == (["9.0"], "auto")
    assert head_dims(result) == {96, 128}
    assert head_dims(plan("head_dim=96", config="none")) == {96}


def test_a_relative_path_starts_at_the_file(plan, saved, tmp_path, monkeypatch):
    saved('{"head_dim": 96}', "deploy/config.json")
    saved('{"head_dim": 256}', "config.json")
    saved('model = "config.json"', "deploy/kernels.toml")
    monkeypatch.chdir(tmp_path)
    assert head_dims(plan(config="deploy/kernels.toml")) == {96}
    assert head_dims(plan(config="deploy", model="config.json")) == {96, 256}


def test_points_remember_their_lines(plan, saved):
    path = saved(FILE)
    assert [source["origin"] for source in plan("head_dim=96", config=path)["sources"]] == [
        "selector term 'head_dim=96'",
        f"{path}:4: selector term 'q=bf16 head_dim=128'",
        f"{path}:5: selector term 'op=decode q=fp16 head_dim=64 page=32'",
    ]


@pytest.mark.parametrize(
    ("text", "line", "message"),
    [
        (FILE.replace("backends", "backend"), 7, "did you mean backends?"),
        (FILE.replace("fp16", "fp61"), 5, "did you mean fp16?"),
        (FILE.replace("head_dim=128", "headdim=128"), 4, "did you mean head_dim?"),
        (FILE.replace('"cuda"', '\n"cdua"'), 8, "did you mean cuda?"),
        (FILE.replace('"9.0"', '"Hoper"'), 8, "did you mean hopper?"),
        (FILE.replace('"off"', '"of"'), 9, "did you mean off?"),
        (FILE.replace('"off"', "off"), 9, "text goes in quotes"),
        (FILE.replace('"off"', '["on", "off"]'), 9, "fp8 takes one value"),
        (FILE.replace("schema = 1", "schema = 2"), 2, "this version reads schema = 1"),
        (FILE.replace("q=bf16", "q=bf16 kv=fp16"), 4, "rule kv-dtype"),
        (FILE + "FP8 = true", 10, "fp8 is given twice"),
        (FILE + "\n[[kernel]]\nq = 'bf16'", 11, "no [tables]"),
        (FILE + "config = 'other.toml'", 10, "unknown option 'config'"),
        (FILE + "model = 'absent.json'", 10, "cannot read"),
        (FILE + "model = '~models/x'", 10, "~models/x"),
        (FILE + 'model = "a\\u0000b"', 10, "null character"),
        ('select = """\nq=bf16;\n\nq=fp61"""', 4, "did you mean fp16?"),
        ('select = [\n"q=bf16",\n', 2, "not TOML"),
        ('schema = 1\rfp8 = "on"\r', 1, r'schema = 1\rfp8 = "on"'),
        ("schema =\xa01", 1, r"schema =\xa01"),
        ("schema = 1\n# für".encode("latin-1"), 2, "save the file as UTF-8"),
        (FILE.encode("utf-16"), 1, "save the file as UTF-8"),
    ],
)
def test_a_mistake_gets_its_file_and_line(refusal, saved, text, line, message):
    path = saved(text)
    error = refusal(config=path)
    assert error.startswith(f"error: {path}:{line}: ")
    assert message in error


def test_an_empty_file_gets_a_notice(plan, saved):
    assert "sets no option" in plan(config=saved("schema = 1\nselect = []"))["notices"]


def test_a_file_that_is_absent_or_huge(refusal, saved, tmp_path):
    assert "cannot read" in refusal(config=tmp_path / "absent.toml")
    assert "did you mean serving?" in refusal(config="servng")
    assert "cannot read" in refusal(config="~nobody-here/kernels.toml")
    assert "nested too deeply" in refusal(config=saved(f"select = {'[' * 2000}{']' * 2000}"))
    path = saved("")
    os.truncate(path, 1 << 30)
    assert "limit of 1 MiB" in refusal(config=path)


def test_each_preset_holds_the_one_before(plan):
    minimal, serving, full = (
        {kernel["name"] for kernel in plan(config=name, archs="9.0")["kernels"]}
        for name in ("Minimal", "serving", "full")
    )
    assert minimal < serving < full


def test_the_full_preset_lacks_no_kernel(plan):
    full = plan(config="full", archs="9.0")
    every_size = ",".join(map(str, range(8, 513, 8)))
    wider = plan(f"q=bf16 head_dim={every_size} page=7", config="full", archs="9.0")
    assert len(wider["kernels"]) == len(full["kernels"])
    assert full["notices"] == ""
