"""Times transformers' compiled ``generate`` on kernelcut against SDPA, on a GPU.

The model has 8 layers of Llama-3.1-8B's shape, with random weights, and a static cache. Both
implementations run in one process and take turns.
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable
from dataclasses import dataclass
from statistics import median
from typing import Any

import torch
import transformers

from kernelcut.integrations.transformers import register

_IMPLEMENTATIONS = ("sdpa", "kernelcut")
_LLAMA: dict[str, Any] = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 32000,
    "max_position_embeddings": 8192,
    "pad_token_id": 0,
    "eos_token_id": None,
}


@dataclass(frozen=True)
class Load:
    prompts: tuple[int, ...]  # their lengths, which are padded on the left to the longest
    new_tokens: int


_LOADS = {"short": Load((128,), 128), "padded": Load(tuple(range(4096, 0, -512)), 64)}


def generation(implementation: str, load: Load, layers: int) -> Callable[[], float]:
    """A function that generates once, and gives the seconds that it took."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(num_hidden_layers=layers, **_LLAMA)
    models: Any = transformers.AutoModelForCausalLM
    with torch.device("cuda"):
        model = models.from_config(config, dtype=torch.bfloat16, attn_implementation=implementation)
        lengths, longest = torch.tensor(load.prompts), max(load.prompts)
        mask = (torch.arange(longest) >= longest - lengths[:, None]).long()
        ids = torch.randint(1, config.vocab_size, mask.shape) * mask
    cache: Any = transformers.StaticCache(config, max_cache_len=longest + load.new_tokens)
    options = {
        "attention_mask": mask,
        "past_key_values": cache,
        "max_new_tokens": load.new_tokens,
        "compile_config": transformers.CompileConfig(fullgraph=True),
    }

    def run() -> float:
        cache.reset()
        torch.cuda.synchronize()
        start = time.perf_counter()
        model.eval().generate(ids, **options)
        torch.cuda.synchronize()
        return time.perf_counter() - start

    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--load", choices=_LOADS, action="append", help="default: all")
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    register()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, ", end="")
    print(f"transformers {transformers.__version__}", flush=True)
    for name in args.load or _LOADS:
        torch.compiler.reset()
        runs = [generation(each, _LOADS[name], args.layers) for each in _IMPLEMENTATIONS]
        rounds = [[run() for run in runs] for _ in range(1 + args.repeats)]
        sdpa, ours = map(median, zip(*rounds[1:], strict=True))  # the first one compiles
        times = f"SDPA {sdpa * 1e3:.1f} ms, kernelcut {ours * 1e3:.1f} ms"
        print(f"{name}: {times}, {sdpa / ours:.2f}x", flush=True)


if __name__ == "__main__":
    main()
