"""Whole models through kernelcut, against eager attention in fp32."""

import copy
import re
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
import transformers
from torch._dynamo.utils import counters
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

from kernelcut import _C, merge_states
from kernelcut._ops.plan.contents import SharedRun, shared_runs
from kernelcut.integrations import _batching, _layer
from kernelcut.integrations.transformers import register

TINY = {
    "vocab_size": 97,
    "hidden_size": 128,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "initializer_range": 0.08,  # large enough for attention to be far from uniform
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
MODELS = {
    "llama": lambda: transformers.LlamaConfig(**TINY),
    "window": lambda: transformers.MistralConfig(**TINY, sliding_window=11),
    "softcap": lambda: transformers.Gemma2Config(
        **TINY, sliding_window=11, attn_logit_softcapping=1.0, query_pre_attn_scalar=32
    ),
    "sinks": lambda: transformers.GptOssConfig(
        **TINY, sliding_window=11, num_local_experts=1, num_experts_per_tok=1
    ),
}
LATENT = {name: value for name, value in TINY.items() if name != "head_dim"} | {
    "num_key_value_heads": 4,
    "q_lora_rank": 32,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}
# Each with a kernel that its last layer must reach.
WIDE_MODELS = {
    "mla": (lambda: transformers.DeepseekV3Config(**LATENT), "_d192v128"),
    "head dim 512": (
        lambda: transformers.Gemma4TextConfig(
            **TINY,
            sliding_window=11,
            layer_types=["sliding_attention", "full_attention"],
            hidden_size_per_layer_input=0,
        ),
        "_d576v512",
    ),
    "sparse": (
        lambda: transformers.GlmMoeDsaConfig(**LATENT, index_topk=12, index_n_heads=4),
        "sparse_",
    ),
}
LENGTH = 40
KEPT = {
    "none": [[(0, 40)]] * 3,
    "left": [[(0, 40)], [(17, 40)], [(39, 40)]],
    "right": [[(0, 40)], [(0, 23)], [(0, 1)]],
    "holes": [[(0, 9), (12, 40)], [(5, 6), (8, 30), (31, 40)], [(3, 20), (35, 40)]],
}


@pytest.fixture(autouse=True)
def registered_and_without_gradients():
    register()
    with torch.no_grad():
        yield


def variant(model, implementation, dtype):
    model = copy.deepcopy(model)
    for parameter in model.parameters():  # buffers, such as the rotary frequencies, stay fp32
        parameter.data = parameter.data.to(dtype)
    for module in model.modules():  # T5's stacks have configs of their own
        if isinstance(module, transformers.PreTrainedModel):
            module.set_attn_implementation(implementation)
    return model


def seeded(config, device, auto=AutoModelForCausalLM):
    """In fp32, with weights that bf16 holds exactly."""
    with torch.device(device):
        model = auto.from_config(
            config, attn_implementation="eager", experts_implementation="eager"
        )
    for name, parameter in model.named_parameters():
        if name.endswith("sinks"):
            parameter.normal_(2, 1)
        parameter.copy_(parameter.bfloat16())
    return model.eval()


def padded_batch(padding, device):
    mask = torch.zeros(3, LENGTH, dtype=torch.long)
    for row, spans in zip(mask, KEPT[padding], strict=True):
        for start, end in spans:
            row[start:end] = 1
    return (torch.randint(1, 97, mask.shape) * mask).to(device), mask.to(device)


def forget_the_last_kernel(device):
    """By running one that is not attention's, so that no earlier test can answer for this one."""
    outs = torch.zeros(2, 1, 1, 8, device=device)
    merge_states(outs, outs.new_zeros(2, 1, 1), lse_base="e")


def assert_as_close_as(peer, model, compute):
    """In bf16, kernelcut is as near to the fp32 model as a peer is, up to rounding noise."""
    exact = compute(model)
    forget_the_last_kernel(model.device)
    errors = {
        name: (compute(variant(model, name, torch.bfloat16)).float() - exact).square().mean().sqrt()
        for name in (peer, "kernelcut")
    }
    assert _C.last_kernels()[0].startswith(("prefill_", "decode_", "sparse_"))
    print({name: f"{error:.4g}" for name, error in errors.items()}, f"spread {exact.std():.3g}")
    assert errors["kernelcut"] <= 1.15 * errors[peer]


def logits_by_steps(ids, mask, prompt, make_cache=lambda model: None):
    """The logits of the real tokens, from a prefill, a chunk of three and then single tokens."""
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    ends = [prompt, *range(prompt + 3, ids.shape[1] + 1)]

    def compute(model):
        cache = make_cache(model) or transformers.DynamicCache(config=model.config)
        logits = [
            model(ids[:, start:end], mask[:, :end], positions[:, start:end], cache).logits
            for start, end in zip([0, *ends], ends, strict=False)
        ]
        return torch.cat(logits, dim=1)[mask.bool()]

    return compute


def with_the_same_keys(compute):
    """Later models attend to the keys that the first one's indexers chose. A rounding that swaps
    one key for another would outweigh every error of attention itself."""
    chosen = []

    def pinned(model):
        earlier = iter(chosen) if chosen else None

        def choose(module, arguments, indices):
            return next(earlier) if earlier else chosen.append(indices)

        indexers = (module for name, module in model.named_modules() if name.endswith(".indexer"))
        with ExitStack() as hooks:
            for indexer in indexers:
                hooks.enter_context(indexer.register_forward_hook(choose))
            return compute(model)

    return pinned


def static_cache(model):
    return transformers.StaticCache(config=model.config, max_cache_len=LENGTH + 9)


@pytest.mark.parametrize("cache", ["no", "dynamic", "static"])
@pytest.mark.parametrize("padding", KEPT)
@pytest.mark.parametrize("name", MODELS)
def test_padded_batches(device, name, padding, cache):
    ids, mask = padded_batch(padding, device)
    compute = {
        "no": lambda model: model(ids, mask, use_cache=False).logits[mask.bool()],
        "dynamic": logits_by_steps(ids, mask, 33),
        "static": logits_by_steps(ids, mask, 33, static_cache),
    }[cache]
    assert_as_close_as("eager", seeded(MODELS[name](), device), compute)


@pytest.mark.parametrize("padding", ["none", "left"])
@pytest.mark.parametrize("name", WIDE_MODELS)
def test_latent_wide_and_sparse_models(device, name, padding):
    config, kernel = WIDE_MODELS[name]
    compute = with_the_same_keys(logits_by_steps(*padded_batch(padding, device), 33))
    assert_as_close_as("eager", seeded(config(), device), compute)
    assert kernel in _C.last_kernels()[0]


def forced_generation(ids, mask, **options):
    """The logits of eight steps, along the same tokens for every model."""
    forced = torch.randint(1, 97, (LENGTH + 8,)).tolist()

    def compute(model):
        is_ours = model.config._attn_implementation == "kernelcut"
        result = model.generate(
            ids,
            attention_mask=mask,
            max_new_tokens=8,
            disable_compile=not (is_ours and "compile_config" in options),
            prefix_allowed_tokens_fn=lambda _, so_far: [forced[len(so_far)]],
            output_logits=True,
            return_dict_in_generate=True,
            **options,
        )
        return torch.stack(result.logits)

    return compute


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", ["llama", "softcap"])
def test_generate(device, name, cache):
    compute = forced_generation(*padded_batch("left", device), cache_implementation=cache)
    assert_as_close_as("eager", seeded(MODELS[name](), device), compute)


@pytest.mark.parametrize("marked_by", ["positions", "offsets", "both"])
@pytest.mark.parametrize("name", ["llama", "window"])
def test_packed_sequences(device, name, marked_by):
    lengths = [17, 1, 30, 5]
    ids = torch.randint(1, 97, (1, sum(lengths)), device=device)
    positions = torch.cat([torch.arange(length, device=device) for length in lengths])[None]
    offsets = torch.tensor([0, 17, 18, 48, 53], dtype=torch.int32, device=device)
    # With a cache, transformers does not look for packing in the positions.
    options = {"position_ids": positions, "use_cache": marked_by == "offsets"}
    if marked_by != "positions":
        options |= {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
        options |= {"max_length_q": 30, "max_length_k": 30}

    def compute(model):
        if model.config._attn_implementation == "kernelcut":
            return model(ids, **options).logits
        return torch.cat([model(part).logits for part in ids.split(lengths, dim=1)], dim=1)

    assert_as_close_as("eager", seeded(MODELS[name](), device), compute)


@pytest.mark.parametrize("padding", KEPT)
def test_encoder(device, padding):
    config = transformers.BertConfig(**TINY | {"hidden_size": 256, "num_attention_heads": 2})
    ids, mask = padded_batch(padding, device)
    model = seeded(config, device, AutoModel)
    assert_as_close_as("eager", model, lambda each: each(ids, mask).last_hidden_state)


@pytest.mark.parametrize("padding", ["none", "right"])
def test_t5s_bias(device, padding):
    sizes = {"d_model": 64, "d_kv": 64, "d_ff": 64, "num_heads": 4, "num_layers": 2}
    model = seeded(transformers.T5Config(vocab_size=97, **sizes), device, AutoModelForSeq2SeqLM)
    for name, parameter in model.named_parameters():
        if "relative_attention_bias" in name:
            parameter.mul_(16)  # so that it outweighs rounding
    ids, mask = padded_batch(padding, device)

    def compute(each):
        first = each(ids, mask, decoder_input_ids=ids[:, :12])
        step = each(ids, mask, decoder_input_ids=ids[:, 12:13], past_key_values=first[1])
        return torch.cat([first.logits, step.logits], dim=1)

    assert_as_close_as("eager", model, compute)


def test_a_head_dim_that_is_no_multiple_of_8(device):
    model = seeded(transformers.LlamaConfig(**TINY | {"head_dim": 100}), device)
    assert_as_close_as("eager", model, logits_by_steps(*padded_batch("left", device), 33))


def test_a_model_with_attention_of_its_own_is_right_and_gets_a_warning():
    config = transformers.BloomConfig(vocab_size=97, hidden_size=128, n_head=2, n_layer=1)
    ids, mask = padded_batch("left", "cpu")
    model = seeded(config, "cpu")
    exact = model(ids, attention_mask=mask).logits
    model.config._attn_implementation = "kernelcut"
    with pytest.warns(RuntimeWarning, match="never calls a registered attention"):
        assert torch.equal(model(ids, attention_mask=mask).logits, exact)


def test_a_model_that_is_written_for_additive_masks(device):
    """Its encoder adds the mask to scores of its own, and its decoder calls kernelcut."""
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 64}
    both = {f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in sizes.items()}
    config = transformers.BigBirdPegasusConfig(
        vocab_size=97, d_model=128, attention_type="original_full", init_std=0.08, **both
    )
    ids, mask = padded_batch("right", device)
    model = seeded(config, device, AutoModelForSeq2SeqLM)
    assert_as_close_as("eager", model, lambda each: each(ids, mask, decoder_input_ids=ids).logits)


@pytest.mark.except_on("sycl")  # its graphs are the CPU's
def test_a_static_cache_compiles_whole(device):
    """The prompt too, whose mask is then made inside the graph."""
    ids, mask = padded_batch("holes", device)
    graphs = []

    def backend(graph, inputs):
        graphs.append([str(node.target) for node in graph.graph.nodes])
        return graph

    def compute(model):
        if model.config._attn_implementation == "kernelcut":
            torch.compiler.reset()
            model.forward = torch.compile(model.forward, fullgraph=True, backend=backend)
        return logits_by_steps(ids, mask, 36, static_cache)(model)

    assert_as_close_as("eager", seeded(MODELS["softcap"](), device), compute)
    assert {sum("kernelcut." in call for call in calls) for calls in graphs} == {2}
    assert not {"item", "tolist", "nonzero"} & {call for calls in graphs for call in calls}


@pytest.mark.slow
@pytest.mark.except_on("sycl")
def test_generate_compiles_one_graph_with_inductor(device):
    ids, mask = padded_batch("left", device)
    options = transformers.CompileConfig(fullgraph=True)
    options._compile_all_devices = True
    torch.compiler.reset()
    counters.clear()
    compute = forced_generation(ids, mask, cache_implementation="static", compile_config=options)
    config = transformers.LlamaConfig(**TINY | {"num_hidden_layers": 1})
    assert_as_close_as("eager", seeded(config, device), compute)
    assert (counters["stats"]["unique_graphs"], counters["graph_break"]) == (1, {})


@pytest.mark.except_on("sycl")  # it generates in a thread of its own, which use_backend misses
@pytest.mark.parametrize("name", ["llama", "window", "sinks"])
def test_continuous_batching(device, name, monkeypatch):
    calls, kernel = [], _layer.flash_attn_varlen_func

    def counted(q, **call):
        out = kernel(q, **call)
        calls.append(("block_table" in call, _C.last_kernels()[0].partition("_")[0]))
        return out

    monkeypatch.setattr(_layer, "flash_attn_varlen_func", counted)
    exact = seeded(MODELS[name](), device)
    prompts = [torch.randint(1, 97, (length,)).tolist() for length in (5, 45, 14, 30, 1)]
    # Small enough for a prompt to be cut in two, and for sequences to cross pages.
    config = transformers.ContinuousBatchingConfig
    page = "page_size" if hasattr(config, "page_size") else "block_size"  # as 5.17 names it
    limits = config(**{page: 16}, num_blocks=64, max_batch_tokens=32)
    if name == "sinks":
        limits.use_cuda_graph = False  # its eager experts wait for the GPU
    settings = transformers.GenerationConfig(max_new_tokens=8, do_sample=False, eos_token_id=-1)
    model = variant(exact, "kernelcut", torch.bfloat16)
    results = model.generate_batch(prompts, settings, limits)

    assert model.config._attn_implementation == "kernelcut"
    assert (False, "prefill") in calls
    assert ((True, "decode") in calls) == (name == "llama")
    assert sorted(result.prompt_ids for result in results.values()) == sorted(prompts)
    for result in results.values():
        tokens = torch.tensor([result.prompt_ids + result.generated_tokens], device=device)
        logits = exact(tokens).logits[0, -9:-1]
        chosen = logits.gather(1, tokens[0, -8:, None])[:, 0]
        assert len(result.generated_tokens) == 8
        assert (logits.amax(-1) - chosen < 0.1 * logits.std()).all()  # the best, but for rounding


def test_continuous_batching_plans_a_step_once_and_finds_a_shared_prefix(monkeypatch):
    attend, plans = _layer.flash_attn_varlen_func, []

    def noted(*arguments, **keywords):
        plans.append(keywords.get("scheduler_metadata"))
        return attend(*arguments, **keywords)

    monkeypatch.setattr(_layer, "flash_attn_varlen_func", noted)
    model = variant(seeded(MODELS["llama"](), "cpu"), "kernelcut", torch.bfloat16)
    limits = transformers.ContinuousBatchingConfig(
        page_size=16, num_blocks=64, max_batch_tokens=256
    )
    settings = transformers.GenerationConfig(
        max_new_tokens=3, do_sample=True, num_return_sequences=3, eos_token_id=-1
    )
    model.generate_batch([torch.randint(1, 97, (200,)).tolist()], settings, limits)
    assert plans[-1] is plans[-2] is not plans[-3]
    assert shared_runs(plans[-1]) == [SharedRun(frozenset(range(3)), range(192))]


def test_continuous_batching_names_a_release_that_it_cannot_serve(monkeypatch):
    manager = _batching.ContinuousBatchingManager
    monkeypatch.setattr(manager, "__init__", manager.__init__)
    monkeypatch.delattr(f"{_batching._PACKAGE}.initialization.is_flash_attention_requested")
    _batching.admit.__wrapped__()
    model = variant(seeded(MODELS["llama"](), "cpu"), "kernelcut", torch.bfloat16)
    with pytest.raises(RuntimeError, match=f"{transformers.__version__}.*is_flash_attention_req"):
        model.generate_batch([[1, 2]], transformers.GenerationConfig(max_new_tokens=1))


def test_a_model_runs_with_gradients_on_and_a_backward_pass_raises(device):
    ids, mask = padded_batch("left", device)
    model = variant(seeded(MODELS["sinks"](), device), "kernelcut", torch.bfloat16)
    for given in (mask, None):
        with torch.enable_grad():
            logits = model(ids, given).logits
            with pytest.raises(RuntimeError, match="kernelcut has no backward pass"):
                logits.sum().backward()
        assert torch.equal(logits, model(ids, given).logits)


def test_autocast(device):
    ids, mask = padded_batch("left", device)
    model = seeded(MODELS["llama"](), device)
    exact = model(ids, mask).logits[mask.bool()]
    errors = {}
    forget_the_last_kernel(device)
    for name in ("eager", "kernelcut"):
        with torch.autocast(torch.device(device).type, torch.bfloat16):
            logits = variant(model, name, torch.float32)(ids, mask).logits
        errors[name] = (logits[mask.bool()] - exact).norm()
    assert "_bf16_" in _C.last_kernels()[0]
    assert errors["kernelcut"] <= 1.15 * errors["eager"]


def test_llama_8b_attention_shape(gpu):
    shape = {"hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8}
    config = transformers.LlamaConfig(**TINY | shape | {"initializer_range": 0.02})
    model = seeded(config, gpu)
    ids = torch.randint(1, 97, (4, 700), device=gpu)
    for first_tokens in ([0, 0, 0, 0], [0, 131, 500, 689]):
        mask = torch.arange(700, device=gpu) >= torch.tensor(first_tokens, device=gpu)[:, None]
        assert_as_close_as("sdpa", model, logits_by_steps(ids, mask.long(), 690))


@pytest.mark.slow
@pytest.mark.slow
def test_smollm2_generates_a_left_padded_batch(device):
    """Downloads the model."""
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    questions = [
        "What is the capital of France?",
        "I am writing a quiz for my class, and I need one short answer from you. "
        "What is the capital of Japan?",
    ]
    batch = tokenizer.apply_chat_template(
        [[{"role": "user", "content": question}] for question in questions],
        add_generation_prompt=True,
        padding=True,
        return_tensors="pt",
    ).to(device)
    prompt = batch.input_ids.shape[1]
    assert not batch.attention_mask[0, 0]

    model = AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.bfloat16, attn_implementation="kernelcut"
    ).to(device)
    ids = model.generate(**batch, max_new_tokens=10, do_sample=False)
    france, japan = tokenizer.batch_decode(ids[:, prompt:])
    assert "Paris" in france and "Tokyo" in japan

    mask = torch.cat([batch.attention_mask, torch.ones_like(ids[:, prompt:])], dim=1)
    exact = variant(model, "eager", torch.float32)
    assert_as_close_as("sdpa", exact, logits_by_steps(ids, mask, prompt))


@pytest.mark.slow
def test_the_page_runs():
    """Downloads the model."""
    page = (Path(__file__).parents[2] / "docs" / "transformers.md").read_text()
    names = {}
    for block in re.findall(r"^```python\n(.*?)^```", page, re.M | re.S):
        exec(block, names)
    assert "Paris" in names["answer"]
    assert ["Paris" in each for each in names["answers"]] == [True, False]
