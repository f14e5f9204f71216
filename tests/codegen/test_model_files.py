"""Models in each form that they are saved in, and what their libraries say of them."""

import json
import subprocess
import sys

import gguf
import pytest

DECODER = {"hidden_size": 192, "num_attention_heads": 2, "torch_dtype": "bfloat16"}
LLAMA = {**DECODER, "model_type": "llama", "architectures": ["LlamaModel"], "num_hidden_layers": 2}
UNET = {
    "_class_name": "UNet2DConditionModel",
    "attention_head_dim": 4,
    "block_out_channels": [32, 160, 320],
    "down_block_types": ["DownBlock2D", "CrossAttnDownBlock2D", "DownBlock2D"],
    "up_block_types": ["UpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"],
}


@pytest.fixture
def folder(tmp_path):
    """Saves each keyword as a JSON file of its name."""

    def save(name="model", **files):
        (tmp_path / name).mkdir(parents=True, exist_ok=True)
        for stem, content in files.items():
            (tmp_path / name / f"{stem}.json").write_text(json.dumps(content))
        return tmp_path / name

    return save


def head_dims(plan):
    return {"/".join(map(str, dict.fromkeys(point["head_dim"]))) for point in plan["requested"]}


def dtypes(plan, head_dim):
    return {(p["q"], p["kv"]) for p in plan["requested"] if p["head_dim"][0] == head_dim}


def test_the_layers_overrule_a_field_that_is_no_attention(plan, folder):
    result = plan(model=folder(config={**LLAMA, "router_head_dim": 200, "rms_norm_eps": None}))
    assert (head_dims(result), result["notices"]) == ({"96"}, "")


@pytest.mark.parametrize("own", [{"auto_map": {"AutoModel": "own.Model"}}, {"architectures": None}])
def test_fields_stay_where_another_class_may_read_them(plan, folder, own):
    config = {**LLAMA, "swa_head_dim": 200, **own}
    assert head_dims(plan(model=folder(config=config))) == {"96", "200"}


def test_a_head_dim_that_no_field_gives(plan, folder):
    result = plan(model=folder(config={"model_type": "videoprism"}))
    assert "256" in head_dims(result)
    assert "reads only fields, and none gives 256" in result["notices"]


@pytest.mark.parametrize("outer", [{}, {"model_type": "unheard_of"}])
def test_a_language_model_that_is_known_inside_a_model_that_is_not(plan, folder, outer):
    inner = {"model_type": "gemma3_text", "hidden_size": 2560, "num_hidden_layers": 2}
    assert head_dims(plan(model=folder(config={**outer, "text_config": inner}))) == {"256"}


@pytest.mark.slow
def test_the_model_is_built_in_another_process(folder):
    model = folder(config={**LLAMA, "router_head_dim": 200})
    script = f"""import sys
from kernelcut._cli import main
main(["plan", "--json", "--backends=cpu", "--model={model}"])
assert "torch" not in sys.modules"""
    assert head_dims(json.loads(subprocess.check_output([sys.executable, "-c", script]))) == {"96"}


def test_a_unet_by_its_fields(plan, folder, fields_alone):
    assert head_dims(plan(model=folder(config=UNET))) == {"40", "80"}


def test_a_pipeline_by_its_layers(plan, folder):
    index = {"unet": ["diffusers", UNET["_class_name"]], "transformer": [None, None]}
    folder("model/unet", config=UNET)
    result = plan(model=folder(model_index=index))
    assert (head_dims(result), result["notices"]) == ({"40", "80"}, "")
    # Here the same field is a head dim, and its default is 8.
    unconditional = folder("other", config={"_class_name": "UNet2DModel"})
    assert head_dims(plan(model=unconditional)) == {"8"}


@pytest.mark.parametrize(
    ("quantisation", "cache"),
    [
        ({"kv_cache_scheme": {"num_bits": 8, "type": "float"}}, "e4m3"),
        ({"kv_cache_scheme": {"num_bits": 8, "type": "int"}}, "int8"),
        ({"quantization": {"kv_cache_quant_algo": "FP8"}}, "e4m3"),
        ({"kv_cache_quant_algo": "NVFP4"}, "nvfp4"),
        ({"kv_cache_scheme": None, "quant_method": "fp8"}, "bf16"),
    ],
)
def test_a_checkpoint_names_the_dtype_of_its_cache(plan, folder, quantisation, cache):
    config = {"text_config": DECODER, "vision_config": {"head_dim": 80}}
    inside = folder(config={**config, "quantization_config": quantisation})
    for model in (inside, folder("older", config=config, hf_quant_config=quantisation)):
        result = plan(model=model, backends="cpu")
        assert dtypes(result, 96) == {("bf16", "bf16"), ("bf16", cache)}
        assert dtypes(result, 80) == {("bf16", "bf16")}


@pytest.mark.parametrize(
    ("signs", "expected"),
    [
        ({"architectures": ["LlamaForCausalLMEagle3"]}, {"bf16"}),
        ({"draft_vocab_size": 100}, {"bf16"}),
        ({"num_hidden_layers": 1}, {"bf16", "fp16"}),
        ({}, {"fp16"}),
    ],
)
def test_a_drafter_runs_in_its_targets_dtype(plan, folder, signs, expected):
    drafter = folder("drafter", config={"head_dim": 64, "torch_dtype": "float16", **signs})
    result = plan(model=f"{drafter},{folder(config=DECODER)}")
    assert dtypes(result, 64) == {(dtype, dtype) for dtype in expected}
    assert dtypes(result, 96) == {("bf16", "bf16")}


def test_mistrals_format(plan, folder):
    tower = {"hidden_size": 128, "num_attention_heads": 2}
    params = {"dim": 192, "hidden_dim": 512, "n_heads": 2, "vision_encoder": tower}
    assert head_dims(plan(model=folder(params=params))) == {"96", "64"}


def test_an_adapter_stands_for_its_base_model(plan, refusal, folder):
    for base in (str(folder("base", config=DECODER)), "../base"):
        adapter = folder(adapter_config={"base_model_name_or_path": base, "r": 8})
        assert head_dims(plan(model=adapter)) == {"96"}
    for base in ("/absent/base", ".", None):
        adapter = folder(adapter_config={"base_model_name_or_path": base})
        assert "in its place" in refusal(model=adapter)


def save_gguf(path, **sizes):
    writer = gguf.GGUFWriter(path, "decoder")
    for name, size in sizes.items():
        add = writer.add_array if isinstance(size, list) else writer.add_uint32
        add(f"decoder.{name.replace('__', '.')}", size)
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list(["a"] * 100)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ({"attention__head_count": [0, 2]}, {"96"}),
        ({"attention__key_length": 256, "attention__key_length_swa": 64}, {"256", "64"}),
        (
            {
                "attention__key_length": 576,
                "attention__value_length": 512,
                "attention__key_length_mla": 192,
                "attention__value_length_mla": 128,
                "attention__kv_lora_rank": 512,
                "rope__dimension_count": 64,
            },
            {"192/128", "576/512"},
        ),
    ],
)
def test_a_gguf_file_or_its_folder(plan, folder, sizes, expected):
    path = folder() / "weights.gguf"
    save_gguf(path, embedding_length=192, **sizes)
    assert head_dims(plan(model=path)) == head_dims(plan(model=path.parent)) == expected


def test_the_vocabulary_of_a_gguf_file_is_not_read(plan, folder):
    path = folder() / "weights.gguf"
    save_gguf(path, embedding_length=192, attention__head_count=2)
    path.write_bytes(path.read_bytes()[:-500])
    assert head_dims(plan(model=path)) == {"96"}


def test_a_gguf_file_that_is_absent_or_cut_short(refusal, folder):
    path = folder() / "weights.gguf"
    assert "cannot read" in refusal(model=path)
    save_gguf(path, embedding_length=192)
    path.write_bytes(path.read_bytes()[:40])
    assert "is not a whole GGUF file" in refusal(model=path)


def test_an_isolated_build_asks_for_the_packages_that_read_its_models(build_hooks, folder):
    adapter = folder(adapter_config={"base_model_name_or_path": "org/name"})
    settings = {"kernelcut.backends": "cpu", "kernelcut.model": f"{adapter},weights.gguf"}
    try:
        asked = build_hooks.get_requires_for_build_wheel(settings)
    finally:
        build_hooks._flags.clear()
    assert asked[-2:] == ["gguf", "huggingface_hub"]
