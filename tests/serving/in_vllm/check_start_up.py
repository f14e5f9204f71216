"""What a user hears before the first request: refusals, misses, warnings and the doctor's list."""

import json
import shlex

import pytest
import transformers
import vllm
from engines import SMALL, assert_agrees, engine, generate, llama, prompts, saved
from families import TWO_HEAD_DIMS
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.model_executor.model_loader import DefaultModelLoader
from vllm.v1.attention import selector

from kernelcut import KernelNotBuiltError
from kernelcut._cli import main
from kernelcut.integrations.vllm import _answer
from kernelcut.integrations.vllm._layers import in_short
from kernelcut.integrations.vllm._release import RELEASE, require_release


@pytest.fixture(autouse=True)
def as_in_a_new_process():
    selector._cached_get_attn_backend.cache_clear()
    cleanup_dist_env_and_memory()
    yield
    cleanup_dist_env_and_memory()


@pytest.fixture
def warnings(monkeypatch):
    said = []

    def warn(logger, text, *parts, **how):
        said.extend([text % parts] if logger.name == "vllm.kernelcut" else [])

    monkeypatch.setattr("logging.Logger.warning", warn)
    return said


def test_ci_runs_the_release_that_the_plugin_names(warnings):
    require_release()
    assert vllm.__version__ == RELEASE and not warnings


def test_an_older_release_is_refused(tmp_path, monkeypatch):
    llama(tmp_path)
    monkeypatch.setattr(vllm, "__version__", "0.35.2")
    with pytest.raises(ValueError, match=f"pip install vllm=={RELEASE}"), engine(tmp_path):
        pass


def test_a_newer_release_is_named_once(tmp_path, monkeypatch, warnings):
    llama(tmp_path)
    monkeypatch.setattr(vllm, "__version__", "0.100.0rc1.dev3")
    with engine(tmp_path):
        assert len(warnings) == 1 and "0.100.0rc1" in warnings[0]


def two_head_dims(folder):
    dims = {"head_dim": 256, "global_head_dim": 512}
    saved(folder, transformers.Gemma4TextConfig(**SMALL | TWO_HEAD_DIMS | dims))


def drafter(folder):
    llama(folder, head_dim=192)
    return {"method": "draft_model", "model": str(folder), "num_speculative_tokens": 2}


def test_one_error_names_every_missing_kernel_before_any_weight_is_read(tmp_path, monkeypatch):
    two_head_dims(tmp_path)
    monkeypatch.delattr(DefaultModelLoader, "load_weights")
    options = {"speculative_config": drafter(tmp_path / "drafter"), "dtype": "float16"}
    options["kv_cache_dtype"] = "int8_per_token_head"
    with pytest.raises(KernelNotBuiltError) as caught, engine(tmp_path, **options):
        pass
    for dim in (192, 256, 512):
        assert f"head_dim={dim}" in caught.value.select
    assert str(caught.value).count("run:") == 1


def test_decoder_layers_on_another_backend_are_named(tmp_path, monkeypatch, warnings):
    """As DeepSeek-V4's are, whose model class picks its own."""
    from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend

    llama(tmp_path, num_hidden_layers=3)
    stock = "vllm.model_executor.layers.attention.attention.get_attn_backend"
    monkeypatch.setattr(stock, lambda *layer, **traits: CPUAttentionBackend)
    with engine(tmp_path, block_size=32):
        (warning,) = warnings
    assert "model.layers.{0-2}.self_attn.attn (Attention on CPU_ATTN)" in warning


def test_nothing_is_said_when_every_layer_is_ours(tmp_path, warnings):
    llama(tmp_path)
    with engine(tmp_path) as llm:
        generate(llm, prompts(3), 1)
    assert not warnings


def test_names_in_short():
    names = [f"a.{n}.b.0" for n in (0, 1, 2, 4, 10, 11)] + ["draft.7", "lone"]
    assert in_short(names) == "a.{0-2,4,10-11}.b.0, draft.7, lone"


def only_a_config(folder, architecture, **config):
    (folder / "config.json").write_text(json.dumps(config | {"architectures": [architecture]}))
    return str(folder)


def test_the_doctor_reads_a_large_model_for_eight_gpus_from_its_config(tmp_path):
    config = transformers.DeepseekV32Config(num_hidden_layers=5).to_dict()
    model = only_a_config(tmp_path, "DeepseekV32ForCausalLM", **config)
    words = [model, "-tp", "8", "--enable-expert-parallel", "--kv-cache-dtype", "fp8", "--port=1"]
    indexer, sparse = _answer.answer([*words, "--dtype", "bfloat16"]).kinds
    assert not indexer.is_ours and "INDEXER" in indexer.summary
    assert "cache fp8_ds_mla" in sparse.summary and "sparse" in sparse.kernels
    assert sparse.layers == "model.layers.{0-4}.self_attn.attn" and not sparse.missing


def test_the_doctor_sees_the_cache_that_a_checkpoint_asks_for(tmp_path):
    scheme = {"num_bits": 8, "type": "float", "strategy": "tensor", "symmetric": True}
    quantised = {"quant_method": "compressed-tensors", "config_groups": {}, "format": "dense"}
    config = transformers.LlamaConfig(**SMALL, head_dim=512, dtype="float16").to_dict()
    config["quantization_config"] = quantised | {"kv_cache_scheme": scheme}
    (kind,) = _answer.answer([only_a_config(tmp_path, "LlamaForCausalLM", **config)]).kinds
    assert "kv=e4m3" in kind.missing


def test_the_doctor_refuses_what_only_several_ranks_cannot_serve(tmp_path):
    config = transformers.BloomConfig(hidden_size=256, n_head=4).to_dict()
    model = only_a_config(tmp_path, "BloomForCausalLM", **config)
    with pytest.raises(ValueError, match="alibi_slopes under decode context parallelism"):
        _answer.answer([model, "-tp", "8", "-dcp", "2"])


@pytest.mark.parametrize(("method", "last_layer"), [("mtp", 4), ("ngram", 3)])
def test_the_doctor_builds_the_drafter_that_a_method_has(tmp_path, method, last_layer):
    config = transformers.DeepseekV3Config(num_hidden_layers=4, num_nextn_predict_layers=1)
    model = only_a_config(tmp_path, "DeepseekV3ForCausalLM", **config.to_dict())
    drafts = json.dumps({"method": method, "num_speculative_tokens": 1})
    (kind,) = _answer.answer([model, "--speculative-config", drafts, "--dtype=bfloat16"]).kinds
    assert f"model.layers.{{0-{last_layer}}}." in kind.layers


def test_after_add_the_same_arguments_start_with_their_drafter(tmp_path, capsys):
    folder = tmp_path / "a model"
    model, drafts = llama(folder), drafter(tmp_path / "drafter")
    words = [str(folder), "--dtype", "float32", "--speculative-config", json.dumps(drafts)]
    arguments = ["--vllm", shlex.join(words), "--json"]

    assert main(["doctor", *arguments]) == 1
    checks = json.loads(capsys.readouterr().out)["checks"]
    target, draft, advice = (check for check in checks if check["name"] == "vllm")
    assert target["status"] == "ok" and "model.layers.{0-1}" in target["message"]
    assert draft["status"] == "problem" and "head_dim=192" in draft["select"]
    assert shlex.split(advice["message"].partition("run: ")[2]) == [
        "kernelcut",
        "add",
        *arguments[:2],
    ]

    assert main(["add", *arguments]) == 0
    assert len(json.loads(capsys.readouterr().out)["added"]) == 2  # prefill and decode
    with engine(folder, speculative_config=drafts) as llm:
        assert_agrees(generate(llm, prompts(20)), model)
