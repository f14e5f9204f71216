"""Checks on a GPU that under VLLM_BATCH_INVARIANT=1 a request has the same bits in any batch."""

import argparse
import sys
from typing import Any

from racing import scores
from racing.models import MODELS
from racing.process import Engine, home_of_engines
from racing.traffic import tokens

CHUNKS = (8192, 333)
LENGTHS = (9, 300, 1500, 5000, 9000)  # the longest have several fixed parts of keys

Scores = list[list[float]]


def every_way(llm: Any) -> dict[str, Scores]:
    prompts = [tokens(length, length) for length in LENGTHS]

    def scored(batch: list[list[int]]) -> Scores:
        """Each prompt's log-probabilities, and then its answer's."""
        llm.reset_prefix_cache()
        cold, cached = scores.of_answers(llm, batch), scores.of_answers(llm, batch)
        if cold != cached:
            raise AssertionError("a cached prefix changes the answer's bits")
        return [a + b for a, b in zip(scores.of_prompts(llm, batch), cold, strict=True)]

    return {"alone": [scored([each])[0] for each in prompts], "in a batch": scored(prompts)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=list(MODELS), default="short-llama")
    parser.add_argument("--eager", action="store_true", help="compile nothing, and use no graphs")
    arguments = parser.parse_args()
    model = MODELS[arguments.model]
    with home_of_engines() as home:
        engines = [
            Engine(
                home,
                model,
                {"VLLM_BATCH_INVARIANT": "1"},
                attention_backend="CUSTOM",
                enforce_eager=arguments.eager,
                enable_prefix_caching=True,
                max_num_batched_tokens=chunk,
                kv_cache_memory_bytes=int(model.cache_gib * 2**30),
            )
            for chunk in CHUNKS
        ]
        for engine in engines:
            engine.started.result()
        found = {
            f"{way}, in chunks of {chunk}": each
            for chunk, engine in zip(CHUNKS, engines, strict=True)
            for way, each in engine.submit(every_way).result().items()
        }
    first = next(iter(found.values()))
    for way, each in found.items():
        verdict = "equal" if each == first else "DIFFERENT"
        print(f"{sum(map(len, each))} log-probabilities {way}: {verdict}")
    return int(any(each != first for each in found.values()))


if __name__ == "__main__":
    sys.exit(main())
