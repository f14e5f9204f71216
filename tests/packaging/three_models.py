"""Runs three small models with random weights on kernelcut, and compares with eager attention.

The argument is a torch device. None of them has the `minimal` preset's bf16 at head dim 128.
"""

import sys

import torch
import transformers

import kernelcut

SIZES = {"vocab_size": 256, "num_hidden_layers": 2, "intermediate_size": 128}
MODELS = {
    "llama": (
        torch.float16,
        {"hidden_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2},
    ),
    "phi": (torch.bfloat16, {"hidden_size": 160, "num_attention_heads": 2}),
    "gemma2": (
        torch.bfloat16,
        {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 256},
    ),
}
PROMPT = 20


def logits(model, attention, tokens):
    """Of a prompt, and of one more token through the cache."""
    model.set_attn_implementation(attention)
    first = model(tokens[:, :PROMPT], use_cache=True)
    second = model(tokens[:, PROMPT:], past_key_values=first.past_key_values)
    return torch.cat([first.logits, second.logits], dim=1).float()


@torch.no_grad()
def main(device):
    kernelcut.integrations.transformers.register()
    torch.manual_seed(0)
    tokens = torch.randint(SIZES["vocab_size"], (2, PROMPT + 1), device=device)
    for name, (dtype, shape) in MODELS.items():
        config = transformers.AutoConfig.for_model(name, **SIZES, **shape)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).to(device).eval()
        ours, eager = (logits(model, each, tokens) for each in ("kernelcut", "eager"))
        exact = logits(model.float(), "eager", tokens)
        errors = [(each - exact).abs().max().item() for each in (ours, eager)]
        print(name, *errors)
        assert errors[0] <= 2 * errors[1], f"{name} is further from fp32 than eager attention is"


if __name__ == "__main__":
    main(sys.argv[1])
