"""Whole models in vLLM's engine, against transformers' eager attention in fp32."""

import importlib
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import transformers
from python_only_platform import CALLS
from vllm import LLM, SamplingParams

from kernelcut import KernelNotBuiltError

NEW_TOKENS = 8
SMALL = {
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 512,
    "initializer_range": 0.1,  # so that attention is far from uniform
}
LATENT = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 512,
    "q_lora_rank": None,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "first_k_dense_replace": 2,  # no experts
    "num_experts_per_tok": 2,
}


def saved(folder, config, model_class=transformers.AutoModelForCausalLM):
    torch.manual_seed(0)
    model = model_class.from_config(config, attn_implementation="eager").eval()
    model.bfloat16().float().save_pretrained(folder)
    return model_class.from_pretrained(folder, attn_implementation="eager")


def llama(folder, **changes):
    config = SMALL | {"num_key_value_heads": 2, "head_dim": 64} | changes
    return saved(folder, transformers.LlamaConfig(**config))


@contextmanager
def engine(model, **changes):
    """Its small budget of tokens gives chunked prefill, and batches that mix it with decode."""
    options = {
        "attention_backend": "CUSTOM",
        "dtype": "float32",
        "enforce_eager": True,
        "skip_tokenizer_init": True,
        "kv_cache_memory_bytes": 64 << 20,
        "block_size": 16,
        "max_model_len": 512,
        "max_num_batched_tokens": 64,
        "max_num_seqs": 4,
    }
    llm = LLM(str(model), **options | changes)
    CALLS.clear()
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()


def prompts(*lengths, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(3, 256, (n,), generator=generator).tolist() for n in lengths]


def generate(llm, token_lists, tokens=NEW_TOKENS):
    options = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, logprobs=0)
    return llm.generate(
        [{"prompt_token_ids": each} for each in token_lists], options, use_tqdm=False
    )


def log_probabilities(result):
    (output,) = result.outputs
    steps = zip(output.token_ids, output.logprobs, strict=True)
    return torch.tensor([step[token].logprob for token, step in steps])


def assert_agrees(results, model, tolerance=1e-3, **inputs):
    """Each token is eager attention's best, and has its log-probability."""
    for result in results:
        new = torch.tensor(result.outputs[0].token_ids)
        whole = torch.cat([torch.tensor(result.prompt_token_ids), new[:-1]])[None]
        with torch.no_grad():
            tokens = {"decoder_input_ids" if inputs else "input_ids": whole}
            eager = model(**tokens, **inputs).logits[0, -len(new) :].log_softmax(-1)
        for wanted in (eager[range(len(new)), new], eager.amax(-1)):
            torch.testing.assert_close(log_probabilities(result), wanted, atol=tolerance, rtol=0)


def query_counts(call):
    return call["cu_seqlens_q"].diff().tolist()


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


def test_windows_and_softcap(tmp_path):
    shape = {"num_key_value_heads": 2, "head_dim": 64, "query_pre_attn_scalar": 32}
    config = transformers.Gemma2Config(
        **SMALL, **shape, sliding_window=20, attn_logit_softcapping=2.0
    )
    model = saved(tmp_path, config)
    with engine(tmp_path) as llm:
        assert_agrees(generate(llm, prompts(5, 100, 30)), model)
    assert {call["window_size"] for call in CALLS} == {None, (19, 19)}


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


class RepeatsTheLastToken:
    """A drafter."""

    def __init__(self, vllm_config):
        self.count = vllm_config.speculative_config.num_speculative_tokens

    def propose(self, sampled_token_ids, *others, **named):
        return [tokens[-1:] * self.count for tokens in sampled_token_ids]

    def load_model(self, *models):
        pass


def test_speculation(tmp_path):
    model = llama(tmp_path)
    drafts = {
        "method": "custom_class",
        "model": f"{__name__}.RepeatsTheLastToken",
        "num_speculative_tokens": 3,
    }
    with engine(tmp_path, speculative_config=drafts) as llm:
        assert_agrees(generate(llm, prompts(5, 70)), model)
    assert [4, 4] in map(query_counts, CALLS)


@pytest.mark.parametrize("cache_dtype", ["fp8", "fp8_per_token_head"])
def test_an_fp8_cache(tmp_path, cache_dtype):
    model = llama(tmp_path, initializer_range=0.05)
    with engine(tmp_path, dtype="bfloat16", kv_cache_dtype=cache_dtype) as llm:
        assert_agrees(generate(llm, prompts(5, 100)), model, tolerance=0.15)
    assert {call["k"].dtype for call in CALLS} == {torch.float8_e4m3fn}


def test_the_benchmark_drives_an_engine(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "benchmarks")
    benchmark = importlib.import_module("serving")
    monkeypatch.setattr(benchmark, "VOCABULARY", SMALL["vocab_size"])
    llama(tmp_path, max_position_embeddings=2048)
    with engine(tmp_path, load_format="dummy", max_model_len=2048) as llm:
        llm.apply_model(benchmark.seed_weights)
        assert torch.tensor(benchmark.log_probabilities(llm)).std() > 0.5
        assert max(query_counts(CALLS[-1])) == 1
        CALLS.clear()
        load = benchmark.Load(conversations=2, prompt=16, answer=3, turns=2, prefix=64)
        assert min(benchmark.time_load(llm.llm_engine, load, seed=1).values()) > 0
    layers, computed = SMALL["num_hidden_layers"], 64 + 2 * 2 * (16 + 2)
    assert sum(len(call["q"]) for call in CALLS) == layers * computed


def test_a_missing_kernel_stops_the_start_up(tmp_path):
    llama(tmp_path, head_dim=512)
    with pytest.raises(KernelNotBuiltError, match="head_dim=512") as caught, engine(tmp_path):
        pass
    assert "q=fp32" in caught.value.select
