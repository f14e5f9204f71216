"""Small models in vLLM's engine, and transformers' eager attention in fp32 to judge them."""

import re
from contextlib import contextmanager

import torch
import transformers
from python_only_platform import CALLS
from safetensors.torch import load_file, save_file
from vllm import LLM, SamplingParams

NEW_TOKENS = 4
SMALL = {
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 512,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "initializer_range": 0.1,  # so that attention is far from uniform
}


def saved(folder, config, model_class=transformers.AutoModelForCausalLM):
    torch.manual_seed(0)
    model = model_class.from_config(config, attn_implementation="eager").eval()
    model.bfloat16().float().save_pretrained(folder)
    return model_class.from_pretrained(folder, attn_implementation="eager")


def rename_weights(folder, pattern, replacement):
    """For the models that transformers does not save under the names that they have on the hub."""
    path = folder / "model.safetensors"
    weights = load_file(path).items()
    save_file({re.sub(pattern, replacement, name): each.clone() for name, each in weights}, path)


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
    CALLS.clear()  # a rank starts as a copy of this process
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
