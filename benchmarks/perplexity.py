"""SmolLM2-135M's perplexity over each dtype of cache.

    pip install ".[transformers]" \\
        -Ckernelcut.select="q=bf16 kv=bf16,e4m3,e5m2,int8,nvfp4 head_dim=64"
    python benchmarks/perplexity.py

Every layer writes its keys and values with reshape_and_cache, and attends to what was stored. The
rest of the model is fp32, so the cache is all that differs from one row to the next.
"""

from __future__ import annotations

import argparse
import math
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

import kernelcut

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WINDOW = 1024


@dataclass(frozen=True)
class Cache:
    title: str
    dtype: torch.dtype
    largest: float = 1.0  # what the one scale takes a tensor's largest value to
    by_token: bool = False

    def written(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """One page that holds ``rows``, and its scale."""
        tokens, heads, dim = rows.shape
        is_nvfp4 = self.dtype == torch.uint8
        page = rows.new_empty(
            (1, tokens, heads, dim * 9 // 16 if is_nvfp4 else dim), dtype=self.dtype
        )
        scale = (
            rows.new_empty((1, tokens, heads)) if self.by_token else rows.abs().max() / self.largest
        )
        slots = torch.arange(tokens, device=rows.device)
        kind = "nvfp4" if is_nvfp4 else "auto"
        kernelcut.reshape_and_cache(rows, None, page, None, slots, kind, scale)
        return page, scale

    def attend(
        self, _: Any, q: Tensor, k: Tensor, v: Tensor, *__: Any, **___: Any
    ) -> tuple[Tensor, None]:
        q, k, v = (each[0].transpose(0, 1) for each in (q, k, v))
        (k, k_descale), (v, v_descale) = self.written(k), self.written(v)
        offsets = torch.tensor([0, len(q)], dtype=torch.int32, device=q.device)
        out = kernelcut.flash_attn_varlen_func(
            q.bfloat16(),
            k,
            v,
            len(q),
            offsets,
            len(q),
            seqused_k=offsets[1:],
            causal=True,
            k_descale=k_descale,
            v_descale=v_descale,
        )
        return out.float()[None], None


CACHES = (
    Cache("bf16", torch.bfloat16),
    Cache("e4m3, one scale", torch.float8_e4m3fn, 448),
    Cache("e4m3, scales by token", torch.float8_e4m3fn, by_token=True),
    Cache("e5m2, one scale", torch.float8_e5m2, 57344),
    Cache("int8, one scale", torch.int8, 127),
    Cache("int8, scales by token", torch.int8, by_token=True),
    Cache("nvfp4", torch.uint8, 6 * 448),
)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--text", type=Path, help="default: the topics of Python's help()")
    parser.add_argument("--windows", type=int, default=4, help=f"of {WINDOW} tokens each")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()

    text = arguments.text.read_text() if arguments.text else "\n".join(topics.values())
    tokens = torch.tensor(AutoTokenizer.from_pretrained(MODEL)(text, verbose=False).input_ids)
    if len(tokens) < arguments.windows * WINDOW:
        parser.error(f"the text has {len(tokens)} tokens, too few for {arguments.windows} windows")
    windows = tokens[: arguments.windows * WINDOW].view(-1, 1, WINDOW).to(arguments.device)
    model: Any = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model.to(arguments.device)
    for index, cache in enumerate(CACHES):
        AttentionInterface.register(f"cache_{index}", cache.attend)
        model.set_attn_implementation(f"cache_{index}")
        losses = [model(each, labels=each, use_cache=False).loss.item() for each in windows]
        print(f"{cache.title:24}{math.exp(sum(losses) / len(losses)):.2f}", flush=True)


if __name__ == "__main__":
    main()
