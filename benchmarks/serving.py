"""Times vLLM on kernelcut against vLLM on its own FlashAttention-3, on one Hopper GPU.

The model has Llama-3.1-8B's shape and seeded weights, and runs in full CUDA graphs. Each engine
gets a process of its own. Build kernelcut with -Ckernelcut.config=serving first.
"""

from __future__ import annotations

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

VOCABULARY = 128256
MODEL = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": VOCABULARY,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rope_theta": 500000.0,
}
BACKENDS = {
    "kernelcut": {"backend": "CUSTOM"},
    "fa3": {"backend": "FLASH_ATTN", "flash_attn_version": 3},
}
# The most that the engines' log-probabilities may differ by on average, for each cache dtype.
TOLERANCES = {"auto": 0.05, "fp8": 0.25}


@dataclass(frozen=True)
class Load:
    """Conversations take their turns together. Each turn adds a prompt and gets an answer."""

    conversations: int
    prompt: int
    answer: int
    turns: int = 1
    prefix: int = 0  # tokens that all share, and that are cached before the clock starts


LOADS = {
    "short chat": Load(conversations=128, prompt=256, answer=128),
    "long prompts": Load(conversations=8, prompt=16384, answer=32),
    "turns over a 32k prefix": Load(conversations=8, prompt=64, answer=32, turns=6, prefix=32768),
}


def tokens(draw: random.Random, count: int) -> list[int]:
    return draw.choices(range(VOCABULARY), k=count)


def seed_weights(model: Any) -> None:
    """vLLM's dummy weights are so small that attention would change no result."""
    import torch

    for index, (name, weight) in enumerate(sorted(model.named_parameters())):
        generator = torch.Generator(weight.device).manual_seed(index)
        if weight.dim() == 1:
            weight.data.fill_(1)
        else:
            spread = 1 if "embed_tokens" in name else weight.shape[1] ** -0.5
            weight.data.normal_(0, spread, generator=generator)


def answer_all(engine: Any, prompts: list[list[int]], length: int) -> list[float]:
    """Gives the seconds to each first token."""
    from vllm import SamplingParams

    sampling = SamplingParams(temperature=0, max_tokens=length, ignore_eos=True, detokenize=False)
    start = time.perf_counter()
    for index, prompt in enumerate(prompts):
        engine.add_request(f"{start}-{index}", {"prompt_token_ids": prompt}, sampling)
    waits: dict[str, float] = {}
    while engine.has_unfinished_requests():
        for result in engine.step():
            waits.setdefault(result.request_id, time.perf_counter() - start)
    return list(waits.values())


def time_load(engine: Any, load: Load, seed: int) -> dict[str, float]:
    draw = random.Random(seed)
    prefix = tokens(draw, load.prefix)
    if prefix:
        answer_all(engine, [prefix], 1)
    histories, waits, seconds = [prefix] * load.conversations, [], 0.0
    for _ in range(load.turns):
        # A history goes on with drawn tokens, so that both engines get the same prompts.
        histories = [history + tokens(draw, load.prompt) for history in histories]
        start = time.perf_counter()
        waits += answer_all(engine, histories, load.answer)
        seconds += time.perf_counter() - start
    generated = load.conversations * load.turns * load.answer
    return {"tokens_per_s": generated / seconds, "first_token_ms": 1e3 * statistics.median(waits)}


def log_probabilities(llm: Any) -> list[float]:
    """Of given tokens, which reach prefill, and of the best next ones, which reach decode."""
    from vllm import SamplingParams

    draw = random.Random(0)
    prompts = [tokens(draw, length) for length in (17, 49, 305, 1025)]
    given = [{"prompt_token_ids": prompt} for prompt in prompts]
    sampling = SamplingParams(temperature=0, max_tokens=1, prompt_logprobs=0, detokenize=False)
    found = [
        step[token].logprob
        for prompt, result in zip(prompts, llm.generate(given, sampling), strict=True)
        for token, step in zip(prompt[1:], result.prompt_logprobs[1:], strict=True)
    ]
    # Each prompt is whole pages, which are now cached, and one token more.
    sampling = SamplingParams(temperature=0, max_tokens=1, logprobs=0, detokenize=False)
    return found + [
        result.outputs[0].cumulative_logprob for result in llm.generate(given, sampling)
    ]


def measure(folder: Path, backend: str, cache: str, repeats: int) -> dict[str, Any]:
    from vllm import LLM

    llm = LLM(
        str(folder),
        load_format="dummy",
        skip_tokenizer_init=True,
        dtype="bfloat16",
        kv_cache_dtype=cache,
        attention_config=BACKENDS[backend],
        compilation_config={"cudagraph_mode": "FULL"},
        enable_prefix_caching=True,
        block_size=16,
        max_model_len=40960,
    )
    llm.apply_model(seed_weights)
    results: dict[str, Any] = {"log_probabilities": log_probabilities(llm)}
    for name, load in LOADS.items():
        runs = []
        for seed in range(1 + repeats):
            llm.reset_prefix_cache()
            runs.append(time_load(llm.llm_engine, load, seed))
        # The first run only warms up.
        results[name] = {key: statistics.median(run[key] for run in runs[1:]) for key in runs[0]}
    return results


def measure_apart(folder: Path, backend: str, cache: str, repeats: int) -> Any:
    settings = {
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_USE_FLASHINFER_SAMPLER": "0",
    }
    command = [
        sys.executable,
        __file__,
        f"--repeats={repeats}",
        "--one",
        str(folder),
        backend,
        cache,
    ]
    subprocess.run(command, env=os.environ | settings, stdout=sys.stderr, check=True)
    return json.loads((folder / "result.json").read_text())


def compare(folder: Path, cache: str, repeats: int) -> bool:
    """Prints the rows of one cache dtype, and says whether the engines agree."""
    ours, theirs = (measure_apart(folder, backend, cache, repeats) for backend in BACKENDS)
    for name in LOADS:
        rates = [each[name]["tokens_per_s"] for each in (ours, theirs)]
        waits = [each[name]["first_token_ms"] for each in (ours, theirs)]
        print(
            f"| {name} | {'bf16' if cache == 'auto' else cache} "
            f"| {rates[0]:.0f} | {rates[1]:.0f} | {rates[0] / rates[1]:.2f} "
            f"| {waits[0]:.0f} | {waits[1]:.0f} | {waits[1] / waits[0]:.2f} |",
            flush=True,
        )
    pairs = zip(ours["log_probabilities"], theirs["log_probabilities"], strict=True)
    difference = statistics.fmean(abs(one - other) for one, other in pairs)
    print(
        f"cache {cache}: log-probabilities differ by {difference:.4f} on average", file=sys.stderr
    )
    return difference <= TOLERANCES[cache]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--caches", nargs="+", choices=list(TOLERANCES), default=list(TOLERANCES))
    parser.add_argument("--repeats", type=int, default=3, help="timed runs in each median")
    parser.add_argument("--one", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.repeats < 1:
        parser.error("--repeats must be at least 1")
    if arguments.one:
        folder, backend, cache = arguments.one
        result = measure(Path(folder), backend, cache, arguments.repeats)
        (Path(folder) / "result.json").write_text(json.dumps(result))
        return 0

    print("| Load | Cache | Tokens/s | FA3's | Ratio | First token, ms | FA3's | Ratio |")
    print("|---|---|--:|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(MODEL))
        agreed = [compare(Path(folder), cache, arguments.repeats) for cache in arguments.caches]
    return 0 if all(agreed) else 1


if __name__ == "__main__":
    sys.exit(main())
