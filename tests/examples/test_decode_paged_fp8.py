"""Downloads SmolLM2-135M."""

import runpy
import sys
from pathlib import Path

from kernelcut import _C

EXAMPLE = Path(__file__).parents[2] / "examples" / "decode_paged_fp8.py"
# Prompts of different lengths. The last one's answer lies several pages before its question.
ANSWERS = {
    "What is the capital of France?": "Paris",
    "Count from 1 to 10, with commas.": "4, 5, 6",
    "My dog is called Biscuit. He is brown, he is four years old, and he likes to swim in the lake "
    "behind our house every morning before breakfast. What is my dog's name?": "Biscuit",
}


def test_it_answers_each_prompt_from_the_fp8_cache(implementation, device, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", *ANSWERS, "--max-new-tokens=24", f"--device={device}"])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    printed = capsys.readouterr().out.split("> ")[1:]
    for (prompt, wanted), text in zip(ANSWERS.items(), printed, strict=True):
        assert wanted in text.removeprefix(prompt)
    assert _C.last_kernels() == [f"decode_{implementation}_bf16_e4m3_bf16_d64"]
