"""Input past a stated limit is refused before any work is done on it."""

import json

import pytest

LLAMA = {"model_type": "llama", "head_dim": 64, "dtype": "bfloat16"}


@pytest.mark.parametrize(
    ("fields", "limit"),
    [
        ({"num_labels": 10**6}, "100,000"),
        ({"num_hidden_layers": 1e9}, "4,096"),
        ({"vision_config": {"depths": [2, 10**9]}}, "4,096"),
        ({"n_routed_experts": 10**9}, "65,536"),
        ({"towers": [{}] * 20_000}, "20,000"),
        ({"quantization_config": {"ignore": [0] * 10**6}}, "1,000,000"),
        ({"model_type": None, **{f"tower{n}_head_dim": 64 for n in range(65)}}, "64"),
    ],
    ids=lambda value: value if isinstance(value, str) else "config",
)
def test_a_config(refusal, tmp_path, fields, limit):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | fields))
    assert f"limit of {limit}" in refusal(model=tmp_path)


def test_a_config_may_list_many_weights_and_labels(plan, tmp_path):
    weights = {f"layers.{n}.gate": {"bits": 4} for n in range(70_000)}
    labels = {str(n): "a label" for n in range(30_000)}
    config = {"head_dim": 64, "quantization_config": weights, "id2label": labels}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert plan(model=tmp_path)["requested"]


@pytest.mark.parametrize("key", ["a", '"a"', r'"\""'])
def test_a_dotted_key(plan, refusal, tmp_path, key):
    path = tmp_path / "kernels.toml"
    path.write_text(".".join([key] * 10_000) + "=1")
    assert "limit of 1,000 dots" in refusal(config=path)
    path.write_text(f"archs = [8.0, 9.0]  # {'.' * 2000}")
    assert plan(config=path)["requested"]


def test_the_parts_of_a_selection(refusal):
    assert "limit of 5,000 terms" in refusal("q=bf16;" * 5001)
    assert "limit of 500" in refusal(model="a.json," * 501)
    assert "limit of 1,000 values" in refusal(f"page={','.join(map(str, range(1, 1002)))}")


def test_the_lines_of_a_conf_file(cli, tmp_path):
    path = tmp_path / "paged_decode.conf"
    path.write_text("8,128,64\n" * 5000)
    assert cli("import-conf", str(path))[0] == 0
    path.write_text("8,128,64\n" * 5001)
    assert "limit of 5,000 lines" in cli("import-conf", str(path))[2]
