import math
from itertools import product

import pytest
import torch
from merge_helpers import random_state
from tensors import assert_identical

from kernelcut import AttentionState
from kernelcut._ops.merge import reference

CONVENTIONS = list(product(["e", "2"], ["HT", "TH"]))


def in_conventions(out, lse, base, layout):
    lse = lse if base == "e" else lse * math.log2(math.e)
    lse = lse if layout == "HT" else lse.T.contiguous()
    return AttentionState(out, lse, lse_base=base, lse_layout=layout)


def test_flash_attention_and_flashinfer_results_combine(device):
    """With as many tokens as heads, no shape would give a wrong layout away."""
    ones = torch.ones(2, 2, 8, device=device)
    keys = torch.tensor([[1.0, 2], [6, 7]], device=device)  # [tokens, heads]
    flash = AttentionState.from_flash_attn(0 * ones, (8 - keys).log().T)
    infer = AttentionState.from_flashinfer(8 * ones, keys.log2())
    for first, second, lse in (flash, infer, math.log(8)), (infer, flash, 3):
        state = first.merge(second)
        torch.testing.assert_close(state.out, keys[..., None] * ones)
        torch.testing.assert_close(state.lse, torch.full_like(keys, lse))


@pytest.mark.parametrize("count", [1, 2, 3, 5])
@pytest.mark.parametrize("first", range(4))
def test_any_mix_of_conventions_merges_into_those_of_the_first(device, count, first):
    parts = [random_state(device, dtype=torch.float32) for _ in range(count)]
    parts[-1][1][0, 1], parts[0][1][1, 0] = math.inf, -math.inf
    states = [in_conventions(*part, *CONVENTIONS[(first + i) % 4]) for i, part in enumerate(parts)]
    inputs = [(state.out.clone(), state.lse.clone()) for state in states]
    got = AttentionState.merge(*states)

    outs, lses = (torch.stack(tensors) for tensors in zip(*parts, strict=True))
    expected = reference.merge(outs, lses.mT, "e")
    wanted = in_conventions(expected.out.float(), expected.lse.float().T, *CONVENTIONS[first])
    assert (got.lse_base, got.lse_layout) == CONVENTIONS[first]
    assert got.lse.is_contiguous()
    torch.testing.assert_close((got.out, got.lse), (wanted.out, wanted.lse))
    assert_identical([(state.out, state.lse) for state in states], inputs)


@pytest.mark.parametrize(("base", "layout"), CONVENTIONS)
def test_a_converted_lse_is_contiguous_for_other_libraries(base, layout):
    part = random_state("cpu")
    state = AttentionState.from_flash_attn(*part).to(lse_base=base, lse_layout=layout)
    assert state.out is part[0]
    assert state.lse.is_contiguous()
    torch.testing.assert_close(state.lse, in_conventions(*part, base, layout).lse)


OUT, LSE = torch.zeros(5, 3, 8), torch.zeros(3, 5)
STATE = AttentionState.from_flash_attn(OUT, LSE)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: AttentionState(OUT, LSE), "lse_base"),
        (lambda: AttentionState.from_flashinfer(OUT, LSE), r"lse must have shape \[5, 3\]"),
        (lambda: AttentionState.from_flash_attn(OUT, LSE.half()), "lse must be torch.float32"),
        (lambda: AttentionState.from_flash_attn(OUT, None), "lse must be a torch.Tensor"),
        (lambda: AttentionState.from_flash_attn(OUT[0], LSE), "out must have shape"),
        (lambda: STATE.to(lse_base=2), "lse_base must be 'e' or '2'"),
        (lambda: STATE.to(lse_layout="BHT"), "lse_layout must be"),
        (lambda: STATE.merge((OUT, LSE)), "others must be AttentionStates"),
        (lambda: STATE.merge(STATE.from_flash_attn(OUT.half(), LSE)), "others .* torch.float32"),
    ],
)
def test_a_mistake_is_named(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake()
