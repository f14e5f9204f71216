import json

import pytest

SELECT = "q=bf16 kv=bf16,e4m3 head_dim=128; q=fp32 head_dim=64; !op=prefill kv=e4m3"


@pytest.fixture
def explain(cli):
    def run(selector, **options):
        status, out, err = cli("explain", selector, "--json", archs="9.0", **options)
        assert status == 0, err
        return json.loads(out)

    return run


@pytest.mark.parametrize(
    ("point", "status", "rules", "implementations"),
    [
        ("q=bf16 head_dim=128", "selected", [], ["cpu", "sm90"]),
        ("q=bf16 head_dim=120", "folded", ["head-dim-tile"], ["cpu", "sm90"]),
        ("q=fp32 head_dim=64", "selected", ["fp32-cpu-only"], ["cpu"]),
        ("q=bf16 kv=e4m3 head_dim=128", "not selected", ["excluded"], []),
        ("q=fp16 head_dim=128", "not selected", ["unselected"], []),
        ("q=e4m3 kv=e5m2 head_dim=128", "unsupported", ["kv-dtype"], []),
    ],
)
def test_each_kind_of_answer(explain, point, status, rules, implementations):
    (answer,) = explain(f"op=prefill {point} page=none", select=SELECT)["points"]
    assert answer["status"] == status
    assert [rule["rule"] for rule in answer["rules"]] == rules
    assert [name.split("_")[1] for name in answer["kernels"]] == implementations
    assert answer["served"] == bool(implementations)


def test_a_family_that_is_in_every_build(explain):
    (answer,) = explain("op=merge")["points"]
    assert (answer["status"], answer["kernels"]) == ("always", ["merge_cpu", "merge_sm90"])


def test_it_names_the_option_that_forbids_a_point(explain):
    answers = explain("kv=e4m3", fp8="off")["points"]
    assert {answer["rules"][0]["rule"] for answer in answers} == {"fp8-off"}


def test_its_selector_adds_what_is_missing(explain):
    question = "q=fp16,bf16 head_dim=64,120"
    missing = explain(question, select="q=bf16")["select"]
    assert missing == "op=prefill,decode q=fp16 kv=fp16 o=fp16 head_dim=64,120 page=none,16"
    assert all(a["served"] for a in explain(question, select=f"q=bf16; {missing}")["points"])


def test_the_text_names_the_lines_that_decide(cli, tmp_path):
    path = tmp_path / "kernels.toml"
    path.write_text('select = [\n  "q=bf16",\n  "!op=prefill",\n]')
    _, out, _ = cli("explain", "q=bf16", "head_dim=64", config=path, backends="cpu")
    selected, excluded = out.split("\n\n")
    assert selected.startswith("op=decode q=bf16")
    assert f"from {path}:2: " in selected
    assert "kernel decode_cpu_bf16_bf16_bf16_d64" in selected
    assert "not in this plan" in excluded
    assert f"from {path}:3: " in excluded


@pytest.mark.parametrize(
    ("selector", "message"),
    [("q=bf61", "did you mean bf16?"), (" ", "empty"), ("q=bf16; !q=bf16", "excludes each")],
)
def test_a_bad_question(cli, selector, message):
    status, out, err = cli("explain", selector)
    assert (status, out) == (2, "")
    assert message in err
