"""Merges whose right results are known without the reference."""

import math

import pytest
import torch
from merge_helpers import merged, random_state
from tensors import assert_identical

from kernelcut import flash_attn_varlen_func, merge_attn_states, merge_states
from kernelcut._ops.attention import reference as _reference
from kernelcut.distributed import correct_attn_out

DTYPES = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
EMPTY = pytest.mark.parametrize("empty", [-math.inf, math.inf])


def constant_state(device, value, lse, dtype=torch.bfloat16):
    out, own_lse = random_state(device, dtype=dtype)
    return out.fill_(value), own_lse.fill_(lse)


@DTYPES
@pytest.mark.parametrize(("base", "log"), [("e", math.log), ("2", math.log2)])
def test_six_keys_and_two_weigh_three_to_one(device, dtype, base, log):
    six, two = constant_state(device, 1, log(6), dtype), constant_state(device, 5, log(2), dtype)
    torch.testing.assert_close(
        merged(six, two, lse_base=base), constant_state(device, 2, log(8), dtype)
    )


@DTYPES
@EMPTY
def test_two_empty_states_give_zero_and_minus_infinity(device, dtype, empty):
    sides = (constant_state(device, math.nan, lse, dtype) for lse in (empty, -math.inf))
    assert_identical(merged(*sides), constant_state(device, 0, -math.inf, dtype))


@DTYPES
@EMPTY
@pytest.mark.parametrize("base", ["e", "2"])
def test_one_empty_side_gives_exactly_the_other(device, dtype, empty, base):
    other, nothing = (
        random_state(device, dtype=dtype),
        constant_state(device, math.nan, empty, dtype),
    )
    assert_identical(merged(other, nothing, lse_base=base), other)
    assert_identical(merged(nothing, other, lse_base=base), other)


@pytest.mark.parametrize("lse", [-3e38, -452548.0, 1e5, 3e38])
def test_no_finite_lse_is_taken_for_empty_or_overflows(device, lse):
    out, total = merged(constant_state(device, 1, lse), constant_state(device, 2, lse))
    assert (out == 1.5).all()
    torch.testing.assert_close(total, torch.full_like(total, lse + math.log(2)))


def test_an_lse_of_nan_is_not_hidden(device):
    good, bad = random_state(device), constant_state(device, 1, math.nan)
    for sides in (good, bad), (bad, good):
        assert all(result.isnan().all() for result in merged(*sides))


@pytest.mark.parametrize("count", [0, 2, 5, 2**40])
def test_tokens_without_context_copy_the_suffix(device, count):
    prefix, suffix = random_state(device), random_state(device)
    out, lse = merged(prefix, suffix)
    out[count:], lse[:, count:] = suffix[0][count:], suffix[1][:, count:]
    prefix[0][count:], prefix[1][:, count:] = math.nan, math.nan
    assert_identical(merged(prefix, suffix, prefill_tokens_with_context=count), (out, lse))


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
@pytest.mark.parametrize(("scale", "wanted"), [(0.25, 12), (2.0**-20, math.inf)])
def test_output_scale_divides_and_saturates(device, dtype, scale, wanted):
    prefix, suffix = constant_state(device, -2, 0), constant_state(device, -4, 0)
    out = torch.empty_like(prefix[0], dtype=dtype)
    merge_attn_states(out, *prefix, *suffix, output_scale=torch.tensor([scale], device=device))
    assert (out.float() == -min(wanted, torch.finfo(dtype).max)).all()


@DTYPES
@pytest.mark.parametrize("head_dim", [8, 100, 128, 576])
@pytest.mark.parametrize("side", [0, 1])
def test_the_result_may_overwrite_an_input(device, dtype, head_dim, side):
    sides = [random_state(device, 67, 5, head_dim, dtype) for _ in range(2)]
    wanted = merged(*sides)
    merge_attn_states(sides[side][0], *sides[0], *sides[1], sides[side][1])
    assert_identical(sides[side], wanted)


@pytest.mark.parametrize("shape", [(0, 3, 16), (5, 0, 16)])
def test_no_rows_are_no_work(device, shape):
    state = random_state(device, *shape)
    assert merged(state, state)[0].shape == shape


def test_no_states_give_an_empty_one(device):
    v = torch.empty(5, 0, 3, 16, device=device, dtype=torch.bfloat16)
    out, lse = merge_states(v, torch.empty(5, 0, 3, device=device), lse_base="e")
    assert_identical((out, lse.T), constant_state(device, 0, -math.inf))


@pytest.mark.parametrize("base", ["e", "2"])
def test_attention_over_chunks_of_keys_merges_into_the_whole(device, base):
    q = torch.randn(7, 4, 64).to(device, torch.bfloat16)
    k, v = torch.randn(2, 90, 2, 64).to(device, torch.bfloat16)

    def arguments(keys):
        starts = torch.tensor([[0, len(q)], [0, len(k[keys])]], dtype=torch.int32, device=device)
        call = {"q": q, "k": k[keys], "v": v[keys], "max_seqlen_q": 7, "max_seqlen_k": 90}
        return call | {"cu_seqlens_q": starts[0], "cu_seqlens_k": starts[1], "lse_base": base}

    chunks = slice(0, 40), slice(40, 40), slice(40, 41), slice(41, 90)
    parts = [flash_attn_varlen_func(**arguments(c), return_softmax_lse=True) for c in chunks]
    outs, lses = (torch.stack(tensors) for tensors in zip(*parts, strict=True))
    out, lse = merge_states(outs.movedim(0, 1), lses.movedim(2, 0), lse_base=base)
    whole = _reference.attention(**arguments(slice(None)))
    # The parts were each rounded once more than the whole is.
    rounding = outs.abs().amax(0).double() * torch.finfo(torch.bfloat16).eps
    assert ((out - whole.out).abs() <= whole.out_tolerance + rounding).all()
    assert ((lse - whole.lse).abs() <= whole.lse_tolerance).all()


@pytest.mark.parametrize(("on_e", "log"), [(True, math.log), (False, math.log2)])
@pytest.mark.parametrize("empty", [-math.inf, math.inf, math.nan])
def test_a_rank_keeps_its_share_of_the_sum(device, on_e, log, empty):
    by_rank = torch.tensor([log(2), empty, log(6), -1000], device=device)
    lses = by_rank[:, None, None].expand(4, 5, 3)
    for rank, (given, wanted) in enumerate([(4, 1), (math.nan, 0), (4, 3), (math.inf, 0)]):
        out, _ = constant_state(device, given, 0)
        same, lse = correct_attn_out(out, lses, rank, None, on_e)
        assert same is out
        assert (out == wanted).all()
        torch.testing.assert_close(lse, torch.full_like(lses[0], log(8)))


def test_rows_are_found_past_two_to_the_31_elements(device):
    """Only the few pages that are touched take memory on the CPU."""
    stride = 2**30 + 8
    storage = torch.empty(2 * stride + 144, dtype=torch.bfloat16, device=device)
    out, *far = (storage.as_strided((3, 3, 16), (stride, 16, 1), 48 * i) for i in range(3))
    prefix, suffix = random_state(device, 3), random_state(device, 3)
    merge_attn_states(out, far[0].copy_(prefix[0]), prefix[1], far[1].copy_(suffix[0]), suffix[1])
    assert_identical(out, merged(prefix, suffix)[0])
