import pytest
import transformers
from engines import NEW_TOKENS, SMALL, assert_agrees, engine, generate, prompts, saved
from families import FAMILIES
from python_only_platform import CALLS

LENGTHS = 5, 70


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_agrees_with_eager_attention(tmp_path, name):
    family = FAMILIES[name]
    config = transformers.AutoConfig.for_model(family.model_type, **SMALL | family.changes)
    model = saved(tmp_path, config)
    with engine(tmp_path, dtype=family.dtype, hf_overrides=family.for_vllm) as llm:
        results = generate(llm, prompts(*LENGTHS))
    assert_agrees(results, model, 1e-3 if family.dtype == "float32" else 0.1)
    computed = sum(length + NEW_TOKENS - 1 for length in LENGTHS)
    assert sum(len(call["q"]) for call in CALLS) == computed * SMALL["num_hidden_layers"]
    assert any(call.get("scheduler_metadata") is not None for call in CALLS)
