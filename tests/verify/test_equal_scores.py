"""An FP8 query on a GPU has the widest tolerance. Equal scores show a dropped key under it."""

from dataclasses import replace

import torch

from kernelcut._ops.attention import reference
from kernelcut._ops.attention.verify import edits
from kernelcut._ops.attention.verify.calls import Scenario, make_call


def test_any_one_key_of_4000_is_missed(monkeypatch):
    rules = reference._Rules
    monkeypatch.setattr(
        reference,
        "_Rules",
        lambda **given: replace(rules(**given), sum_step=reference._FP8_SUM_STEP),
    )
    call = make_call(Scenario(((1, 4000),), (1, 1)), ("e4m3", "e4m3", "bf16"), (128, 128), "cpu")
    edits.zero_queries(call, None)
    expected = reference.attention(**call)

    def mismatches(dropped):
        seen = (torch.arange(4000) != dropped).expand(len(call["q"]), -1)
        result = reference.attention(**call, attn_mask=seen)
        return reference.compare(expected, result.out.bfloat16(), result.lse.T.float())

    assert not mismatches(-1)
    assert all(mismatches(key) for key in range(0, 4000, 100))
