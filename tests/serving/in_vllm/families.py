"""A tiny config for each family of models. The table in docs/vllm.md lists the same ones."""

from typing import NamedTuple


class Family(NamedTuple):
    model_type: str
    changes: dict  # to the small config that they all start from
    dtype: str = "float32"
    for_vllm: dict | None = None  # where vLLM reads the config otherwise than transformers does


GROUPED = {"num_key_value_heads": 2, "head_dim": 64}
WIDE = {"num_key_value_heads": 2, "hidden_size": 256}  # for those that derive the head dim
WINDOWS = GROUPED | {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
ROUTED = EXPERTS | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1}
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
TWO_HEAD_DIMS = WINDOWS | {
    "global_head_dim": 128,
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": 256,
}
MIMO_FOR_VLLM = {
    "hybrid_layer_pattern": [1, 0],
    "swa_num_attention_heads": 4,
    "swa_num_key_value_heads": 2,
    "swa_head_dim": 192,
    "swa_v_head_dim": 128,
    "sliding_window_size": 20,
    "add_swa_attention_sink_bias": True,
    "swa_rope_theta": 10_000,
    "rope_theta": 5_000_000,
    "partial_rotary_factor": 0.334,
    "layernorm_epsilon": 1e-5,
}

FAMILIES = {
    "Llama 3": Family("llama", GROUPED),
    "OpenLLaMA 3B": Family("llama", GROUPED | {"head_dim": 100}),
    "Llama 4": Family(
        "llama4_text",
        GROUPED
        | {"attention_chunk_size": 32, "no_rope_layers": [1, 0], "intermediate_size_mlp": 128}
        | {"num_local_experts": 2, "interleave_moe_layer_step": 2},
    ),
    "Mistral": Family("mistral", GROUPED | {"sliding_window": 20}),
    "Ministral 3": Family("ministral3", GROUPED),
    "Mixtral": Family("mixtral", GROUPED | {"num_local_experts": 4}),
    "Qwen2.5": Family("qwen2", WIDE),
    "Qwen3": Family("qwen3", GROUPED),
    "Qwen3 MoE": Family("qwen3_moe", GROUPED | EXPERTS | {"num_experts": 4}),
    "Gemma 2": Family("gemma2", WINDOWS | {"attn_logit_softcapping": 2.0}),
    "Gemma 4": Family("gemma4_text", TWO_HEAD_DIMS),
    "gpt-oss": Family("gpt_oss", WINDOWS | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "Phi-4": Family("phi3", WIDE),
    "GLM-4.5": Family("glm4_moe", GROUPED | ROUTED),
    "MiniMax-M2": Family(
        "minimax_m2",
        GROUPED | {"num_local_experts": 4, "num_experts_per_tok": 2},
        for_vllm={"rotary_dim": 64, "scoring_func": "sigmoid", "use_routing_bias": True},
    ),
    "MiMo-V2": Family(
        "mimo_v2_flash",
        WINDOWS | {"num_key_value_heads": 1, "head_dim": 192, "mlp_layer_types": ["dense"] * 2},
        "bfloat16",
        MIMO_FOR_VLLM,
    ),
    "OLMo 3": Family("olmo3", WINDOWS | WIDE),
    "Granite": Family("granite", WIDE | {"attention_multiplier": 0.1}),
    "Command A": Family(
        "cohere2", WINDOWS | WIDE | {"logit_scale": 1.0}, for_vllm={"sliding_window": 19}
    ),
    "EXAONE 4": Family("exaone4", WINDOWS),
    "SmolLM3": Family("smollm3", WIDE | {"no_rope_layers": [1, 0]}),
    "ERNIE 4.5": Family("ernie4_5", GROUPED),
    "Hunyuan": Family("hunyuan_v1_dense", GROUPED),
    "Seed-OSS": Family("seed_oss", GROUPED),
    "BLOOM": Family("bloom", {"hidden_size": 256}),
    "DeepSeek-V3": Family("deepseek_v3", LATENT | {"q_lora_rank": 64}, "bfloat16"),
    "GLM-4.7-Flash": Family(
        "glm4_moe_lite",
        LATENT
        | ROUTED
        | {"q_lora_rank": 64, "qk_nope_head_dim": 192, "v_head_dim": 256}
        | {"first_k_dense_replace": 1, "num_experts_per_tok": 4},  # all, so that none is a near tie
        "bfloat16",
    ),
}
