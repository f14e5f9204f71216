"""The loads that an engine is timed on. A seed gives every engine the same tokens."""

import random
import time
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cache
from typing import Any, Protocol

import torch


@cache
def tokens(seed: Hashable, count: int) -> list[int]:
    return random.Random(str(seed)).choices(range(10, 32768), k=count)


def _sampling(length: int, **options: object) -> Any:
    from vllm import SamplingParams

    greedy = {"temperature": 0, "ignore_eos": True, "detokenize": False}
    return SamplingParams(max_tokens=length, **greedy | options)


def answer(llm: Any, prompts: list[list[int]], length: int, **options: object) -> Any:
    given = [{"prompt_token_ids": prompt} for prompt in prompts]
    return llm.generate(given, _sampling(length, **options), use_tqdm=False)


class Load(Protocol):
    def histories(self) -> list[list[int]]:
        """What is cached before the clock starts."""

    def serve(self, llm: Any, seed: int, briefly: bool) -> None: ...


@dataclass(frozen=True)
class Rounds:
    """Conversations take their turns together. Each turn adds a prompt and gets an answer."""

    conversations: int
    prompt: int
    answer: int
    turns: int = 1
    prefix: int = 0  # tokens that all share
    samples: int = 1  # of each prompt

    def histories(self) -> list[list[int]]:
        return [tokens("prefix", self.prefix)] if self.prefix else []

    def serve(self, llm: Any, seed: int, briefly: bool) -> None:
        texts = [tokens("prefix", self.prefix)] * self.conversations
        for turn in range(1 if briefly else self.turns):
            texts = [
                text + tokens((self, seed, turn, index), self.prompt)
                for index, text in enumerate(texts)
            ]
            length = 3 if briefly else self.answer
            answer(llm, texts, length, n=self.samples, temperature=float(self.samples > 1))


class Agents:
    """Eight long conversations that share nothing, and whose turns overlap."""

    def histories(self) -> list[list[int]]:
        return [tokens(("agent", index), 16384 + 5120 * index) for index in range(8)]

    def serve(self, llm: Any, seed: int, briefly: bool) -> None:
        texts, engine = self.histories(), llm.llm_engine

        def ask(index: int, turns_left: int) -> None:
            name = f"{index} {turns_left} {seed}"
            draw = random.Random(name)
            texts[index] = texts[index] + tokens(name, draw.randint(100, 1300))
            length = 3 if briefly else draw.randint(16, 96)
            engine.add_request(name, {"prompt_token_ids": texts[index]}, _sampling(length))

        for index in range(len(texts)):
            ask(index, 0 if briefly else 3)
        while engine.has_unfinished_requests():
            for result in engine.step():
                index, turns_left = map(int, result.request_id.split()[:2])
                if result.finished and turns_left:
                    ask(index, turns_left - 1)


LOADS: dict[str, Load] = {
    "agents": Agents(),
    "one document": Rounds(conversations=64, prompt=64, answer=64, prefix=32768),
    "turns over a prefix": Rounds(conversations=8, prompt=64, answer=24, turns=3, prefix=32768),
    "rollouts": Rounds(conversations=4, prompt=4096, answer=64, samples=16),
    "long prompts": Rounds(conversations=2, prompt=32768, answer=16),
    "short chat": Rounds(conversations=128, prompt=256, answer=64),
    "one stream": Rounds(conversations=1, prompt=512, answer=128),
}


def seconds(llm: Any, load: Load, seed: int, briefly: bool = False) -> float:
    answer(llm, load.histories(), 1)
    start = time.perf_counter()
    load.serve(llm, seed, briefly)
    return time.perf_counter() - start


def kernel_milliseconds(llm: Any, load: Load, seed: int) -> dict[str, float]:
    """Most first. A kernel that is launched early counts from the end of the one before."""
    answer(llm, load.histories(), 1)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        load.serve(llm, seed, briefly=False)
    traced: Any = profile.profiler
    runs = [
        (event.start_ns(), event.end_ns(), event.name())
        for event in traced.kineto_results.events()
        if event.device_type().name == "CUDA"
    ]
    spent: Counter[str] = Counter()
    busy_until = 0
    for start, end, name in sorted(runs):
        spent[name] += max(0, end - max(start, busy_until))
        busy_until = max(busy_until, end)
    return {name: nanoseconds / 1e6 for name, nanoseconds in spent.most_common()}
