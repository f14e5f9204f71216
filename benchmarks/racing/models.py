"""The shapes of the models, and weights under which attention decides the result."""

from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Model:
    title: str
    config: dict[str, Any]
    cache_gib: float  # of a 16-bit cache that holds any one load but the agents'


_ANY = {"dtype": "bfloat16", "max_position_embeddings": 131072, "vocab_size": 32768}
_LLAMA = _ANY | {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
_GEMMA4 = _ANY | {
    "architectures": ["Gemma4ForCausalLM"],
    "model_type": "gemma4_text",
    "hidden_size": 5376,
    "hidden_size_per_layer_input": 0,
    "intermediate_size": 21504,
    "num_hidden_layers": 12,
    "layer_types": [
        "sliding_attention" if layer % 6 < 5 else "full_attention" for layer in range(12)
    ],
    "sliding_window": 1024,
    "num_attention_heads": 32,
    "num_key_value_heads": 16,
    "head_dim": 256,
    "num_global_key_value_heads": 4,
    "global_head_dim": 512,
    "attention_k_eq_v": True,
}
_SPARSE = _ANY | {
    "architectures": ["DeepseekV32ForCausalLM"],
    "model_type": "deepseek_v32",
    "hidden_size": 7168,
    "intermediate_size": 8192,
    "num_hidden_layers": 6,
    "first_k_dense_replace": 12,
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "index_topk": 2048,
    "index_n_heads": 64,
    "index_head_dim": 128,
}

MODELS = {
    "llama": Model("Llama-3.1-8B", _LLAMA | {"num_hidden_layers": 32, "vocab_size": 128256}, 10),
    "short-llama": Model("4 layers of Llama-3.1-8B", _LLAMA | {"num_hidden_layers": 4}, 1.5),
    "gemma4": Model("A fifth of Gemma-4-31B", _GEMMA4, 10),
    "sparse": Model("6 dense layers of DeepSeek-V3.2", _SPARSE, 2),
}


def seed_weights(model: torch.nn.Module) -> None:
    """Every projection keeps its input's size, and logits have a spread near one."""
    is_gemma = "Gemma" in type(model).__name__
    for seed, (name, weight) in enumerate(sorted(model.named_parameters())):
        if weight.dim() == 1:
            # Gemma leaves the softmax's scale to the norm of its queries.
            scales_logits = is_gemma and "q_norm" in name
            weight.data.fill_(len(weight) ** -0.5 if scales_logits else "bias" not in name)
        elif weight.dim() == 2:
            is_embedding = "embed_tokens" in name and not is_gemma  # which scales its own up
            spread = 1 if is_embedding else weight.shape[1] ** -0.5
            generator = torch.Generator(weight.device).manual_seed(seed)
            weight.data.normal_(0, spread, generator=generator)
