"""Two ranks, each a process, with tensor parallelism and then decode context parallelism too."""

import pytest
import transformers
from engines import SMALL, assert_agrees, engine, generate, llama, prompts, saved
from families import LATENT
from python_only_platform import CALLS

from kernelcut.distributed import correct_attn_out

SHARED_OUT = {"decode_context_parallel_size": 2}
IN_RUNS = SHARED_OUT | {"cp_kv_cache_interleave_size": 4}


def forms_of_calls(worker):
    """Heads, ranks that the kernel was told of, and whether it was given ranges."""
    return {
        (call["q"].shape[1], call.get("cp_world_size", 1), call.get("key_ranges") is not None)
        for call in CALLS
    }


def assert_right_on_two_ranks(folder, model, forms, tolerance=1e-3, **options):
    with engine(folder, tensor_parallel_size=2, **options) as llm:
        results = generate(llm, prompts(3, 70))
        assert llm.collective_rpc(forms_of_calls) == [forms] * 2
    assert_agrees(results, model, tolerance)


@pytest.mark.parametrize(
    ("options", "forms"),
    [
        ({}, {(2, 1, False)}),
        (SHARED_OUT, {(4, 2, False)}),
        (IN_RUNS | {"dcp_comm_backend": "a2a"}, {(4, 1, True), (4, 1, False)}),
    ],
    ids=["heads", "keys", "runs of keys and all-to-all"],
)
def test_a_dense_model(tmp_path, options, forms):
    assert_right_on_two_ranks(tmp_path, llama(tmp_path, num_key_value_heads=1), forms, **options)


@pytest.mark.parametrize(
    ("options", "forms"), [(SHARED_OUT, {(4, 2, False)}), (IN_RUNS, {(4, 1, True), (4, 1, False)})]
)
def test_a_latent_model(tmp_path, monkeypatch, options, forms):
    # vLLM's own cannot be launched by Triton's interpreter.
    monkeypatch.setattr("vllm.v1.attention.ops.dcp.correct_attn_out", correct_attn_out)
    model = saved(tmp_path, transformers.DeepseekV2Config(**SMALL, **LATENT))
    assert_right_on_two_ranks(tmp_path, model, forms, 0.1, dtype="bfloat16", **options)


def test_an_interleave_that_a_connector_raises_after_the_layers_are_built(tmp_path, monkeypatch):
    def as_for_nixl(config, groups):
        config.parallel_config.cp_kv_cache_interleave_size = config.cache_config.block_size

    monkeypatch.setattr("vllm.config.VllmConfig.adjust_dcp_kv_cache_interleave_size", as_for_nixl)
    model, forms = llama(tmp_path, num_key_value_heads=1), {(4, 1, True), (4, 1, False)}
    assert_right_on_two_ranks(tmp_path, model, forms, **SHARED_OUT)
