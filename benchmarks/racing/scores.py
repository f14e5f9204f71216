"""Log-probabilities of given tokens, so that two engines score the same text."""

from typing import Any

from racing.traffic import answer, tokens

FORCED = 1000  # the token that answers are made of


def of_prompts(llm: Any, prompts: list[list[int]]) -> list[list[float]]:
    """These come from prefill."""
    results = answer(llm, prompts, 1, prompt_logprobs=0)
    return [
        [
            step[token].logprob
            for token, step in zip(text[1:], each.prompt_logprobs[1:], strict=True)
        ]
        for text, each in zip(prompts, results, strict=True)
    ]


def of_answers(llm: Any, prompts: list[list[int]]) -> list[list[float]]:
    """All but each first one come from decode."""
    results = answer(llm, prompts, 8, logprobs=0, allowed_token_ids=[FORCED])
    return [[step[FORCED].logprob for step in each.outputs[0].logprobs] for each in results]


def _after_prefixes(llm: Any, seed: str) -> list[list[float]]:
    """Two groups share a system prompt, and each its own document."""
    prefixes = [tokens(seed, 2048) + tokens((seed, group), 3000) for group in range(2)]
    answer(llm, prefixes, 1)
    return of_answers(llm, [prefixes[row % 2] + tokens(row, 20 + row) for row in range(24)])


def sample(llm: Any) -> dict[str, list[list[float]]]:
    return {
        "prompts": of_prompts(llm, [tokens(length, length) for length in (17, 49, 305, 1025)]),
        "shared": _after_prefixes(llm, "one"),
        "control": _after_prefixes(llm, "another"),
    }
