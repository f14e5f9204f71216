"""What the engine does around a model: caching, speculation, encoders and quantised caches."""

import importlib
from pathlib import Path

import pytest
import torch
import transformers
from engines import (
    SMALL,
    assert_agrees,
    engine,
    generate,
    llama,
    prompts,
    query_counts,
    saved,
)
from families import GROUPED, LATENT, TWO_HEAD_DIMS
from python_only_platform import CALLS
from vllm import SamplingParams

from kernelcut._ops.plan.contents import SharedRun, shared_runs


def test_smollm2_with_chunked_prefill_and_prefix_caching():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, attn_implementation="eager"
    )
    story = "A lighthouse keeper counted the ships that passed in the night, and wrote them down. "
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    short, long = (tokenizer(text)["input_ids"] for text in ("Paris is", story * 5))
    with engine(name) as llm:
        results = generate(llm, [short, long], 4)
        results += generate(llm, [[*long, *short]], 4)
    assert_agrees(results, model)

    assert results[-1].num_cached_tokens == len(long) // 16 * 16
    computed = sum(len(r.prompt_token_ids) - r.num_cached_tokens + 3 for r in results)
    assert sum(len(call["q"]) for call in CALLS) == computed * model.config.num_hidden_layers
    assert any(min(counts) == 1 and max(counts) > 8 for counts in map(query_counts, CALLS))


def test_latent_attention(tmp_path):
    model = saved(tmp_path, transformers.DeepseekV2Config(**SMALL, **LATENT))
    with engine(tmp_path, dtype="bfloat16", max_num_batched_tokens=160) as llm:
        assert_agrees(generate(llm, prompts(5, 350, 30)), model, tolerance=0.1)
    forms = {(call["q"].shape[-1], call["causal"]) for call in CALLS}
    absorbed, new_tokens, context = (64, True), (192, True), (192, False)
    assert forms == {absorbed, new_tokens, context}


def test_an_encoder(tmp_path):
    config = transformers.BertConfig(**SMALL | {"num_attention_heads": 2})
    model = saved(tmp_path, config, transformers.AutoModel)
    token_lists = prompts(5, 40, 17)
    tokenizer = {"tokenizer": "google-bert/bert-base-uncased", "skip_tokenizer_init": False}
    with engine(tmp_path, runner="pooling", max_model_len=64, **tokenizer) as llm:
        results = llm.embed([{"prompt_token_ids": each} for each in token_lists], use_tqdm=False)
    for tokens, result in zip(token_lists, results, strict=True):
        with torch.no_grad():
            first = model(torch.tensor([tokens])).last_hidden_state[0, 0]
        got = torch.tensor(result.outputs.embedding)
        torch.testing.assert_close(got, first / first.norm(), atol=1e-4, rtol=0)
    assert sum(len(call["q"]) for call in CALLS) == (5 + 40 + 17) * config.num_hidden_layers


def test_cross_attention():
    name = "openai/whisper-tiny"
    model = transformers.WhisperForConditionalGeneration.from_pretrained(
        name, attn_implementation="eager"
    )
    audio = (torch.arange(16000) ** 2 * 1e-5).sin().numpy()
    features = transformers.AutoFeatureExtractor.from_pretrained(name)(
        audio, sampling_rate=16000, return_tensors="pt"
    )
    prompt = {
        "encoder_prompt": {"prompt": "", "multi_modal_data": {"audio": (audio, 16000)}},
        "decoder_prompt": "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>",
    }
    options = {"skip_tokenizer_init": False, "max_model_len": 448, "max_num_batched_tokens": 2048}
    with engine(name, **options) as llm:
        sampling = SamplingParams(temperature=0, max_tokens=3, ignore_eos=True, logprobs=0)
        results = llm.generate(prompt, sampling, use_tqdm=False)
    assert_agrees(results, model, tolerance=1e-2, **features)
    over_audio = [call for call in CALLS if call["max_seqlen_k"] == 1500 != len(call["q"])]
    assert len(over_audio) == 3 * model.config.decoder_layers


def test_layers_that_share_a_cache_and_skip_most_of_a_prompt(tmp_path):
    shared = {"num_hidden_layers": 4, "num_kv_shared_layers": 2}
    shared["layer_types"] = TWO_HEAD_DIMS["layer_types"] * 2
    model = saved(tmp_path, transformers.Gemma4TextConfig(**SMALL | TWO_HEAD_DIMS | shared))
    with engine(tmp_path, kv_sharing_fast_prefill=True) as llm:
        assert_agrees(generate(llm, prompts(40)), model)
    assert [len(call["q"]) for call in CALLS[:4]] == [40, 1, 1, 1]


def test_qwen3_5_whose_linear_layers_share_the_pages(tmp_path, monkeypatch):
    """vLLM's kernels for those are compiled ones, so here they give zeros and spoil their state."""

    def spoil_the_state(layer, batch, qkv, b, a, out):
        out.zero_()
        for state in layer.kv_cache:
            state[batch.non_spec_state_indices_tensor] = torch.nan

    kernels = "vllm.model_executor.layers.mamba.ops.cpu.gdn_attention._cpu_gdn_attention_nonspec"
    monkeypatch.setattr(kernels, spoil_the_state)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    linear = {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "linear_key_head_dim": 32}
    kinds = {"layer_types": ["linear_attention", "full_attention"]}
    model = saved(tmp_path, transformers.Qwen3_5TextConfig(**SMALL | GROUPED | linear | kinds))
    model.model.layers[0].linear_attn.out_proj.weight.data.zero_()
    with engine(tmp_path, dtype="bfloat16", enable_prefix_caching=False) as llm:
        assert_agrees(generate(llm, prompts(5, 100)), model, tolerance=0.1)
    assert CALLS[-1]["k"].shape[1] == 48  # vLLM makes a page as large as a state


def test_speculation(tmp_path):
    model = llama(tmp_path)
    drafts = {"method": "draft_model", "model": str(tmp_path), "num_speculative_tokens": 3}
    with engine(tmp_path, speculative_config=drafts) as llm:
        assert_agrees(generate(llm, prompts(5, 30), 6), model)
    assert [4, 4] in map(query_counts, CALLS)


@pytest.mark.parametrize("is_latent", [False, True])
def test_batch_invariance_leaves_one_form_of_call(tmp_path, monkeypatch, is_latent):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    # vLLM would put its Triton matrix products in torch's place, for the rest of the process.
    invariance = "vllm.model_executor.determinism.batch_invariant.init_batch_invariance"
    monkeypatch.setattr(invariance, lambda: None)
    latent = transformers.DeepseekV2Config(**SMALL, **LATENT)
    model = saved(tmp_path, latent) if is_latent else llama(tmp_path)
    with engine(tmp_path, dtype="bfloat16", max_num_batched_tokens=160) as llm:
        assert_agrees(generate(llm, prompts(5, 200)), model, tolerance=0.1)
    assert {(call["num_splits"], call["block_table"] is None) for call in CALLS} == {(1, False)}


@pytest.mark.parametrize("cache_dtype", ["fp8", "fp8_per_token_head"])
def test_an_fp8_cache(tmp_path, cache_dtype):
    model = llama(tmp_path, initializer_range=0.05)
    with engine(tmp_path, dtype="bfloat16", kv_cache_dtype=cache_dtype) as llm:
        assert_agrees(generate(llm, prompts(5, 100)), model, tolerance=0.15)
    assert {call["k"].dtype for call in CALLS} == {torch.float8_e4m3fn}


def test_a_step_is_planned_once_and_finds_the_shared_prefix(tmp_path):
    model = llama(tmp_path)
    prefix, *questions = prompts(200, 5, 9, 14)
    with engine(tmp_path) as llm:
        generate(llm, [prefix], 1)
        assert_agrees(generate(llm, [prefix + each for each in questions]), model)
    first, second = (call["scheduler_metadata"] for call in CALLS[-2:])
    assert first is second
    assert shared_runs(first) == [SharedRun(frozenset(range(3)), range(192))]


def test_the_benchmark_drives_an_engine(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "benchmarks")
    models, scores, traffic = (
        importlib.import_module(f"racing.{name}") for name in ("models", "scores", "traffic")
    )
    llama(tmp_path, vocab_size=32768)
    with engine(tmp_path, load_format="dummy") as llm:
        llm.apply_model(models.seed_weights)
        prompt = traffic.tokens(0, 20)
        (decoded,) = scores.of_answers(llm, [prompt])
        (prefilled,) = scores.of_prompts(llm, [prompt + [scores.FORCED] * len(decoded)])
        assert torch.tensor(prefilled).std() > 0.5
        assert decoded == pytest.approx(prefilled[-len(decoded) :], abs=1e-3)
        CALLS.clear()
        load = traffic.Rounds(conversations=2, prompt=16, answer=3, turns=2, prefix=64)
        assert traffic.seconds(llm, load, seed=1) > 0
    layers, computed = SMALL["num_hidden_layers"], 64 + 2 * 2 * (16 + 2)
    assert sum(len(call["q"]) for call in CALLS) == layers * computed
