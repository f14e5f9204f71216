"""Answers a batch of prompts with SmolLM2-135M over a paged FP8 KV cache.

    pip install ".[transformers]" -Ckernelcut.select="q=bf16 kv=e4m3 head_dim=64 page=16"
    python examples/decode_paged_fp8.py "What is the capital of France?" "Name a large ocean."

transformers runs the layers around attention. The batch is packed with no padding, pages are
handed out as sequences grow, and a sequence leaves the batch when it ends.
"""

import argparse
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

import kernelcut

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FP8 = torch.float8_e4m3fn
PAGE_SIZE = 16
HEADROOM = 2  # for later tokens that are larger than the prompts' largest


@dataclass
class Sequence:
    pending: list[int]  # the tokens that are not in the cache yet
    cached: int = 0
    pages: list[int] = field(default_factory=list)
    answer: list[int] = field(default_factory=list)


class Step:
    """What one forward pass tells the kernels. Making it gives each pending token a slot."""

    def __init__(self, batch: list[Sequence], free_pages: list[int], device: torch.device) -> None:
        positions, slots = [], []
        for sequence in batch:
            for position in range(sequence.cached, sequence.cached + len(sequence.pending)):
                if position % PAGE_SIZE == 0:
                    sequence.pages.append(free_pages.pop())
                positions.append(position)
                slots.append(sequence.pages[-1] * PAGE_SIZE + position % PAGE_SIZE)
            sequence.cached += len(sequence.pending)

        def int32(values: list[Any]) -> Tensor:
            return torch.tensor(values, dtype=torch.int32, device=device)

        width = max(len(each.pages) for each in batch)
        self.tokens = torch.tensor([t for each in batch for t in each.pending], device=device)
        self.positions = torch.tensor(positions, device=device)
        self.slots = torch.tensor(slots, device=device)
        self.layout: dict[str, Any] = {
            "cu_seqlens_q": int32([0, *accumulate(len(each.pending) for each in batch)]),
            "max_seqlen_q": max(len(each.pending) for each in batch),
            "seqused_k": int32([each.cached for each in batch]),
            "max_seqlen_k": max(each.cached for each in batch),
            "block_table": int32([each.pages + [-1] * (width - len(each.pages)) for each in batch]),
        }


class LayerCache:
    """One layer's pages, with a scale for each KV head that is taken from the prompts."""

    def __init__(self, pages: int, k: Tensor, v: Tensor) -> None:
        self.k, self.v = k.new_empty((2, pages, PAGE_SIZE, *k.shape[1:]), dtype=FP8)
        self.k_scale, self.v_scale = (
            each.abs().amax((0, 2)).float() * HEADROOM / torch.finfo(FP8).max for each in (k, v)
        )


def paged_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    step: Step,
    caches: dict[int, LayerCache],
    pages: int,
    **_: Any,
) -> tuple[Tensor, None]:
    q, k, v = (each[0].transpose(0, 1) for each in (query, key, value))
    if module.layer_idx not in caches:
        caches[module.layer_idx] = LayerCache(pages, k, v)
    cache = caches[module.layer_idx]
    kernelcut.reshape_and_cache(
        k, v, cache.k, cache.v, step.slots, k_scale=cache.k_scale, v_scale=cache.v_scale
    )
    out = kernelcut.flash_attn_varlen_func(
        q,
        cache.k,
        cache.v,
        causal=True,
        k_descale=cache.k_scale,
        v_descale=cache.v_scale,
        **step.layout,
    )
    return out[None], None


@torch.inference_mode()
def generate(prompts: list[str], max_new_tokens: int, device: torch.device) -> list[str]:
    AttentionInterface.register("paged_fp8", paged_attention)
    tokenizer: Any = AutoTokenizer.from_pretrained(MODEL)
    model: Any = AutoModelForCausalLM.from_pretrained(
        MODEL, dtype=torch.bfloat16, attn_implementation="paged_fp8"
    )
    model.to(device)
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    encoded = tokenizer.apply_chat_template(chats, add_generation_prompt=True)
    batch = sequences = [Sequence(tokens) for tokens in encoded["input_ids"]]

    pages = sum((len(each.pending) + max_new_tokens) // PAGE_SIZE + 1 for each in sequences)
    free_pages = list(range(pages))
    caches: dict[int, LayerCache] = {}
    while batch:
        step = Step(batch, free_pages, device)
        logits = model(
            step.tokens[None],
            position_ids=step.positions[None],
            use_cache=False,
            logits_to_keep=step.layout["cu_seqlens_q"][1:] - 1,
            step=step,
            caches=caches,
            pages=pages,
        ).logits
        for sequence, token in zip(batch, logits[0].argmax(-1).tolist(), strict=True):
            sequence.answer.append(token)
            ended = token == tokenizer.eos_token_id or len(sequence.answer) >= max_new_tokens
            sequence.pending = [] if ended else [token]
        batch = [each for each in batch if each.pending]
    return [tokenizer.decode(each.answer, skip_special_tokens=True) for each in sequences]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompts", nargs="+")
    parser.add_argument("--max-new-tokens", type=int, default=40)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    answers = generate(args.prompts, args.max_new_tokens, torch.device(args.device))
    for prompt, answer in zip(args.prompts, answers, strict=True):
        print(f"> {prompt}\n{answer}\n")


if __name__ == "__main__":
    main()
