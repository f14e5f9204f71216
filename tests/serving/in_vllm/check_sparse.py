"""DeepSeek-V3.2 through the model class that vLLM takes on CUDA, whose Triton kernels write the
cache and whose layers read our metadata. A fixed rule stands in for the indexer on both sides."""

import pytest
import torch
import transformers
from engines import (
    NEW_TOKENS,
    SMALL,
    assert_agrees,
    engine,
    generate,
    prompts,
    rename_weights,
    saved,
)
from families import LATENT
from python_only_platform import CALLS
from transformers.models.deepseek_v32 import modeling_deepseek_v32
from triton.runtime import interpreter
from vllm import ModelRegistry
from vllm.forward_context import get_forward_context
from vllm.models.deepseek_v32 import attention
from vllm.models.deepseek_v32.nvidia.model import DeepseekV32ForCausalLM

from kernelcut.distributed import correct_attn_out
from kernelcut.integrations.vllm import _expanded

TOP_K = 16


def chosen_keys(positions):
    """A token's own and those before it, or every other one once there are too many."""
    steps = torch.where(positions < TOP_K, 1, 2)[:, None] * torch.arange(TOP_K)
    return (positions[:, None] - steps).clamp(min=-1)


def fill_indices(*arguments, **options):
    batch = get_forward_context().attn_metadata
    if batch is not None:
        batch = batch[arguments[1].replace("indexer.k_cache", "attn")]
        counts = batch.query_start_loc.diff().tolist()
        ends = zip(batch.seq_lens.tolist(), counts, strict=True)
        positions = torch.cat([torch.arange(end - count, end) for end, count in ends])
        arguments[13][: len(positions)] = chosen_keys(positions)


def round_to_nearest(numbers, source, target, rounding):
    """Triton's interpreter truncates, where a GPU rounds."""
    dtypes = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp8e4nv": torch.float8_e4m3fn}
    flat = torch.tensor(numbers).flatten().view(dtypes[source.name]).to(dtypes[target.name])
    return flat.view(torch.uint8).numpy().view(f"u{flat.itemsize}").reshape(numbers.shape)


def heads_of_calls(worker):
    return [call["q"].shape[1] for call in CALLS]


@pytest.fixture
def model(tmp_path, monkeypatch):
    def choose(self, hidden_states, **others):
        positions = torch.arange(hidden_states.shape[1])
        keys = chosen_keys(positions)
        return torch.where(keys < 0, positions[:, None], keys)[None]

    monkeypatch.setattr(modeling_deepseek_v32.DeepseekV32Indexer, "forward", choose)
    monkeypatch.setattr(attention, "sparse_attn_indexer", fill_indices)
    monkeypatch.setattr(interpreter, "_convert_float", round_to_nearest)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(_expanded, "ABSORBED_QUERIES", 4)  # so that the prompts can be short
    ModelRegistry.register_model("DeepseekV32ForCausalLM", DeepseekV32ForCausalLM)
    sizes = {"q_lora_rank": 64, "num_attention_heads": 2, "num_key_value_heads": 2}
    indexer = {"index_topk": TOP_K, "index_n_heads": 2, "index_head_dim": 128}
    return saved(tmp_path, transformers.DeepseekV32Config(**SMALL | LATENT | sizes | indexer))


@pytest.mark.parametrize(
    ("cache_dtype", "row", "tolerance"), [("auto", 64, 0.1), ("fp8", 656, 0.2)]
)
def test_deepseek_v32(model, tmp_path, cache_dtype, row, tolerance):
    options = {"kv_cache_dtype": cache_dtype, "block_size": 64, "max_num_batched_tokens": 16}
    with engine(tmp_path, dtype="bfloat16", **options) as llm:
        results = generate(llm, prompts(2, 9, 26))
    assert_agrees(results, model, tolerance)
    sparse = [call for call in CALLS if call.get("indices") is not None]
    assert {call["k"].shape[-1] for call in sparse} == {row}
    assert {call["q"].shape[-1] for call in CALLS} == {64, 192}  # a short prompt is expanded


def test_deepseek_v32_with_its_keys_shared_out_between_two_ranks(model, tmp_path, monkeypatch):
    monkeypatch.setattr("vllm.v1.attention.ops.dcp.correct_attn_out", correct_attn_out)
    ranks = {"tensor_parallel_size": 2, "decode_context_parallel_size": 2}
    with engine(tmp_path, dtype="bfloat16", block_size=64, **ranks) as llm:
        results = generate(llm, prompts(2, 20))
        assert llm.collective_rpc(heads_of_calls) == [[2] * 2 * NEW_TOKENS] * 2
    assert_agrees(results, model, 0.1)


def test_hy4_keeps_its_sinks(tmp_path, monkeypatch):
    """No prompt is longer than the top-k, so both indexers would choose every key."""

    def choose_all(self, hidden_states, latent_query, positions, *others, **named):
        keys = torch.arange(64)
        self.topk_indices_buffer[: len(positions)] = torch.where(
            keys <= positions[:, None], keys, -1
        )

    monkeypatch.setattr("vllm.models.hy_v4.nvidia.attention.Indexer.forward", choose_all)
    sizes = {"q_lora_rank": 64, "mlp_layer_types": ["dense"] * 2, "learnable_sink_init": 2.0}
    indexer = {"index_topk": 64, "index_n_heads": 2, "index_head_dim": 128}
    model = saved(tmp_path, transformers.HYV4Config(**SMALL | LATENT | sizes | indexer))
    rename_weights(tmp_path, r"hc_pre\.(hc_\w+_layer)", r"\1.hc_pre")
    rename_weights(tmp_path, r"hc_pre\.hc_head", "hc_head")
    rename_weights(tmp_path, r"mlp\.linear_gate", "mlp.gate_proj")
    with engine(tmp_path, dtype="bfloat16", block_size=64) as llm:
        assert_agrees(generate(llm, prompts(3, 20)), model, 0.1)
    assert all(call["s_aux"].tolist() == [2.0] * 4 for call in CALLS)
    assert len(CALLS) == NEW_TOKENS * SMALL["num_hidden_layers"]
