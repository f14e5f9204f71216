import json
import subprocess
import sys
from functools import partial

import pytest

from kernelcut.codegen.families._sources import model_library

DECODER = {"hidden_size": 1536, "num_attention_heads": 12, "torch_dtype": "bfloat16"}
LATENT = {
    **DECODER,
    "kv_lora_rank": 128,
    "qk_nope_head_dim": 64,
    "qk_rope_head_dim": 32,
    "v_head_dim": 64,
}


def without(config, field):
    return {name: value for name, value in config.items() if name != field}


@pytest.fixture
def saved(tmp_path):
    def save(config, folder="model"):
        path = tmp_path / folder / "config.json"
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(config))
        return path

    return save


def shapes(plan):
    return {(point["q"], *point["head_dim"]) for point in plan["requested"]}


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (DECODER, {("bf16", 128, 128)}),
        ({**DECODER, "head_dim": 256}, {("bf16", 256, 256)}),
        ({**DECODER, "head_dim": None, "kv_lora_rank": None}, {("bf16", 128, 128)}),
        ({**DECODER, "num_attention_heads": [12, None, 12]}, {("bf16", 128, 128)}),
        ({**DECODER, "head_dim": [None, 64], "v_head_dim": [64, 64]}, {("bf16", 64, 64)}),
        ({**DECODER, "per_layer_config": [None, {"hidden_size": None}]}, {("bf16", 128, 128)}),
        ({**DECODER, "kv_lora_rank": 512, "qk_nope_head_dim": None}, {("bf16", 128, 128)}),
        (
            {**LATENT, "qk_rope_head_dim": None, "v_head_dim": None},
            {("bf16", 64, 64), ("bf16", 128, 128)},
        ),
        ({**DECODER, "engram_head_dim": 256}, {("bf16", 128, 128)}),
        ({**DECODER, "dtype": "float16"}, {("fp16", 128, 128)}),
        ({**DECODER, "kv_channels": 64}, {("bf16", 64, 64)}),
        ({**DECODER, "head_dim": 192, "v_head_dim": 128}, {("bf16", 192, 128)}),
        ({**DECODER, "global_head_dim": 256}, {("bf16", 128, 128), ("bf16", 256, 256)}),
        (
            {**DECODER, "per_layer_config": {"5": {"head_dim": 64}}},
            {("bf16", 128, 128), ("bf16", 64, 64)},
        ),
        ({**DECODER, "quantization_config": {"quant_method": "fp8"}}, {("bf16", 128, 128)}),
        ({"n_embd": 640, "n_head": 8}, {(q, 80, 80) for q in ("fp16", "bf16", "fp32")}),
        ({**DECODER, "hidden_size_per_head": 64}, {("bf16", 64, 64)}),
        ({**DECODER, "head_dim": 0, "kv_channels": 0, "swa_head_dim": 0}, {("bf16", 128, 128)}),
        ({**DECODER, "hidden_size": 3200, "num_attention_heads": 32}, {("bf16", 104, 104)}),
        ({**DECODER, "head_dim": 20, "v_head_dim": 9}, {("bf16", 24, 16)}),
        (
            {"d_model": 512, "n_heads": 8, "torch_dtype": "float32"},
            {("fp32", 64, 64), ("fp16", 64, 64), ("bf16", 64, 64)},
        ),
        ({"hidden_size": 8, "dtype": "float16", "text_config": DECODER}, {("bf16", 128, 128)}),
        ({"dtype": "float16", "text_config": {"head_dim": 96}}, {("fp16", 96, 96)}),
    ],
)
def test_shapes_of_a_config(plan, saved, config, expected):
    assert shapes(plan(model=saved(config))) == expected


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"hidden_size": 1024}, "no num_attention_heads"),
        ({"text_config": {"num_attention_heads": 8}, "hidden_size": 512}, "no hidden_size"),
        ({**DECODER, "num_attention_heads": 0}, "num_attention_heads must be a positive integer"),
        ({**DECODER, "num_attention_heads": [12, 24]}, "num_attention_heads must be"),
        ({**DECODER, "head_dim": True}, "head_dim must be"),
        ({**DECODER, "num_attention_heads": 7}, "not a multiple of num_attention_heads"),
        ({**DECODER, "hidden_size": 12000}, "hidden_size / num_attention_heads is 1000"),
        ({**DECODER, "global_head_dim": 1024}, "global_head_dim is 1024"),
        ({**DECODER, "head_dim": 64, "kv_lora_rank": 512}, "no qk_nope_head_dim"),
        *((without(LATENT, field), f"no {field}") for field in LATENT if field not in DECODER),
        ({"vision_config": {"head_dim": 72}}, "no hidden_size or num_attention_heads"),
        ({"global_head_dim": 64, "hidden_size": 512}, "no num_attention_heads"),
        ({"hidden_size": 512, "vision_config": {"head_dim": 72}}, "no num_attention_heads"),
        (
            {"thinker": {"text_config": {"hidden_size": 512}, "vision_config": {"head_dim": 72}}},
            "thinker.text_config has no head_dim, and no num_attention_heads",
        ),
        ({**DECODER, "torch_dtype": "int8"}, "torch_dtype: unknown dtype"),
        ({**DECODER, "per_layer_config": 3}, "per_layer_config"),
        ({"text_config": "llama"}, "text_config must be an object"),
        ([DECODER], "an object is wanted"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(refusal, saved, config, message):
    assert message in refusal(model=saved(config))


def test_files_that_hold_no_config(refusal, tmp_path):
    assert "cannot read" in refusal(model=tmp_path / "absent.json")
    assert "config.json: No such file" in refusal(model=tmp_path)
    (tmp_path / "config.json").write_text('{\n"head_dim": 64,,}')
    assert "line 2" in refusal(model=tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(plan, tmp_path, encoding):
    text = json.dumps(DECODER, indent=2).replace("\n", "\r\n")
    (tmp_path / "config.json").write_bytes(text.encode(encoding))
    assert shapes(plan(model=tmp_path)) == {("bf16", 128, 128)}


def test_models_and_selectors_add_up(plan, saved):
    models = f"{saved(DECODER).parent}, {saved({**DECODER, 'head_dim': 96}, 'other')}"
    result = plan("q=fp16 head_dim=64; !op=prefill", model=models)
    assert shapes(result) == {("bf16", 128, 128), ("bf16", 96, 96), ("fp16", 64, 64)}
    assert {point["op"] for point in result["requested"]} == {"decode"}


def test_fp8_on_adds_the_combinations_that_give_the_models_dtype(plan, saved):
    result = plan(model=saved({**DECODER, "torch_dtype": "float16"}), fp8="on")
    assert {(p["q"], p["kv"], p["o"]) for p in result["requested"]} == {
        ("fp16", "fp16", "fp16"),
        ("fp16", "e4m3", "fp16"),
        ("fp16", "e5m2", "fp16"),
        ("e4m3", "e4m3", "fp16"),
        ("e5m2", "e5m2", "fp16"),
    }


@pytest.mark.parametrize(
    ("config", "head_dims"),
    [
        ({"text_config": DECODER, "vision_config": {"hidden_size": 144, "num_heads": 2}}, {72}),
        (
            {**DECODER, "vision_config": {"embed_dim": 160, "hidden_size": 1536, "num_heads": 2}},
            {80},
        ),
        ({**DECODER, "audio_config": {"d_model": 128, "encoder_attention_heads": 2}}, {64}),
        ({**DECODER, "audio_config": {"hidden_size": 192, "conf_num_attention_heads": 2}}, {96}),
        ({**DECODER, "visual": {"width": 208, "heads": 2, "torch_dtype": "float32"}}, {104}),
        ({"thinker_config": {"text_config": DECODER, "vision_config": {"head_dim": 72}}}, {72}),
        ({"encoder": {"head_dim": 64}, "decoder": DECODER}, {64}),
        (
            {
                "d_model": 256,
                "decoder_attention_heads": 2,
                "encoder_attention_heads": 8,
                "dtype": "bfloat16",
            },
            {32},
        ),
        ({**DECODER, "head_dim": 128, "vit_hidden_size": 144, "vit_num_heads": 2}, {72}),
        ({**DECODER, "img_width": 160, "num_img_heads": 2}, {80}),
        ({"text_config": DECODER, "mm_audio_d_model": 96, "mm_audio_n_head": 2}, {48}),
        ({**DECODER, "towers": [{"head_dim": 36}, {"head_dim": 96}]}, {40, 96}),
        ({**DECODER, "backbone": {"embed_dim": 96, "num_heads": [3, 6], "hidden_size": 192}}, {32}),
        ({**DECODER, "backbone": {"hidden_sizes": [32, 160], "num_heads": [1, 2]}}, {32, 80}),
        ({**DECODER, "linear_attn_config": {"head_dim": 32, "num_heads": 4}}, set()),
        ({**DECODER, "head_dim": [128, 64, 128]}, {64}),
        ({**DECODER, "global_head_dim": 512}, {512}),
        ({**DECODER, "swa_num_attention_heads": 24}, {64}),
        ({**DECODER, "linear_head_dim": 32, "mamba_head_dim": 48, "audio_config": None}, set()),
        ({**DECODER, "kv_lora_rank": None, "qk_nope_head_dim": 0, "v_head_dim": 0}, set()),
    ],
)
def test_every_part_of_a_model_counts(plan, saved, config, head_dims):
    result = plan(model=saved(config), backends="cpu")
    assert shapes(result) == {("bf16", size, size) for size in (128, *head_dims)}
    assert result["notices"] == ""


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ({"vision_config": {"head_dim": 640}}, "vision_config: head_dim is 640"),
        ({"vit_heads": 16, "vit_channels": 1024}, "no vit_hidden_size"),
        ({"head_dim_of_tower": 72}, "head_dim_of_tower looks like attention"),
        ({"adapter": {"qk_channels": 72}}, "adapter.qk_channels looks like attention"),
        ({"index_topk": 2048}, "no index_head_dim"),
        ({"vision_config": {"hidden_size": 768}}, "vision_config has no head_dim"),
        ({"audio_config": {"head_dim": 64, "per_layer_config": 3}}, "per_layer_config"),
        ({"encoder_attention_heads": 7}, "not a multiple of encoder_attention_heads"),
    ],
)
def test_a_further_part_without_a_kernel_is_a_notice(plan, saved, part, message):
    result = plan(model=saved({**DECODER, **part}))
    assert shapes(result) == {("bf16", 128, 128)}
    assert message in result["notices"]


def ops(plan):
    return {(point["op"], *point["head_dim"]) for point in plan["requested"]}


def test_latent_attention_has_two_forms_and_ignores_head_dim(plan, saved):
    expanded = {("prefill", 96, 64), ("decode", 96, 64)}
    assert ops(plan(model=saved({**LATENT, "head_dim": 32}))) == {*expanded, ("decode", 160, 128)}
    assert ops(plan(model=saved({**LATENT, "kv_lora_rank": None}))) == expanded


def test_an_indexer_brings_sparse_attention_over_the_cache(plan, saved):
    config = {**LATENT, "kv_lora_rank": 512, "qk_rope_head_dim": 64, "index_topk": 2048}
    path = saved({**config, "index_head_dim": 64})
    dense = {("prefill", 128, 64), ("decode", 128, 64), ("decode", 576, 512), ("sparse", 576, 512)}
    for fp8 in ("auto", "on"):
        result = plan(model=path, fp8=fp8)
        assert (ops(result), result["notices"]) == ({*dense, ("indexer", 64, 64)}, "")

    result = plan(model=path, fp8="off")
    assert ops(result) == dense
    assert "(index_head_dim is 64) yields no kernel: rule fp8-off" in result["notices"]
    result = plan(model=saved({**config, "index_head_dim": 256}))
    assert ops(result) == dense
    assert "rule indexer-head-dim" in result["notices"]


@pytest.mark.parametrize(
    "indexer",
    [
        {"indexer_head_dim": 64, "indexer_topk": 512},
        {"dsa_indexer_head_dim": 64, "dsa_indexer_top_k": 512},
        {"indexer_config": {"head_dim": 64, "num_heads": 32, "topk": 512}},
        {"sparse_attention_config": {"index_head_dim": 64, "index_topk": 512}},
    ],
)
def test_an_indexer_under_other_keys(plan, saved, indexer):
    result = plan(model=saved({**DECODER, **indexer}))
    attention = {(op, 128, 128) for op in ("prefill", "decode", "sparse")}
    assert (ops(result), result["notices"]) == ({*attention, ("indexer", 64, 64)}, "")


def test_transformers_loads_every_part_in_the_dtype_of_the_whole(plan, saved, fields_alone):
    config = {"model_type": "llava", "transformers_version": "5.0.0", "dtype": "float16"}
    result = plan(model=saved({**config, "text_config": {**DECODER, "head_dim": 128}}))
    assert shapes(result) == {("fp16", 128, 128), ("bf16", 128, 128)}


ABRIDGED = {
    "model_type": "gemma3",
    "transformers_version": "4.50.0",
    "dtype": "bfloat16",
    "text_config": {"model_type": "gemma3_text", "hidden_size": 3840, "num_attention_heads": 16},
}


def test_where_torch_is_hidden_transformers_still_gives_the_defaults_of_a_class(saved):
    script = f"""import sys
sys.modules["torch"] = None
from kernelcut._cli import main
main(["plan", "--json", "--backends=cpu", "--model={saved(ABRIDGED)}"])"""
    result = json.loads(subprocess.check_output([sys.executable, "-c", script]))
    assert shapes(result) == {("bf16", 256, 256), ("bf16", 64, 64)}  # and the default tower


def test_without_transformers_an_abridged_config_gets_the_remedy(plan, refusal, saved, monkeypatch):
    monkeypatch.setattr(model_library, "ask", lambda *_: model_library.Answer())
    assert "install a transformers" in plan(model=saved(ABRIDGED))["notices"]
    lacking_heads = {"text_config": {"model_type": "gemma3_text", "hidden_size": 2560}}
    assert "install a transformers" in refusal(model=saved(lacking_heads))


def test_an_isolated_build_does_not_wait_for_transformers(plan, saved, fields_alone, monkeypatch):
    monkeypatch.delattr(model_library, "ask")
    config = {**DECODER, "model_type": "llama", "transformers_version": "4.43.0"}
    assert shapes(plan(model=saved(config))) == {("bf16", 128, 128)}


@pytest.mark.parametrize("depth", [600, 100_000])
def test_a_config_that_is_nested_too_deeply(refusal, tmp_path, depth, request):
    request.addfinalizer(partial(sys.setrecursionlimit, sys.getrecursionlimit()))
    sys.setrecursionlimit(1000)  # Python's own, which compiling with torch raises
    (tmp_path / "config.json").write_text('{"a":' * depth + "{}" + "}" * depth)
    assert "nested too deeply" in refusal(model=tmp_path)


def test_a_point_remembers_its_fields(plan, saved):
    path = saved({"text_config": DECODER, "vision_config": {"head_dim": 72}})
    assert [source["origin"] for source in plan(model=path)["sources"]] == [
        f"model '{path}' (text_config: hidden_size / num_attention_heads is 128)",
        f"model '{path}' (vision_config: head_dim is 72)",
    ]


def test_an_id_is_read_from_the_hub_cache(plan, refusal, monkeypatch, tmp_path):
    from huggingface_hub import constants

    repository, commit = tmp_path / "models--example--decoder", "0" * 40
    (repository / "refs").mkdir(parents=True)
    (repository / "refs" / "main").write_text(commit)
    (repository / "snapshots" / commit).mkdir(parents=True)
    (repository / "snapshots" / commit / "config.json").write_text(json.dumps(DECODER))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    assert shapes(plan(model="example/decoder")) == {("bf16", 128, 128)}
    assert "Hugging Face gave no config.json" in refusal(model="example/absent")

    older = "1" * 40
    (repository / "refs" / "v1.0").write_text(older)
    (repository / "snapshots" / older).mkdir()
    (repository / "snapshots" / older / "config.json").write_text(json.dumps(LATENT))
    for revision in ("v1.0", older):
        assert ("bf16", 96, 64) in shapes(plan(model=f"example/decoder@{revision}"))
