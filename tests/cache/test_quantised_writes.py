"""Writes to int8 and NVFP4 caches, and those that work out their scales."""

import math

import pytest
import torch

from kernelcut import reshape_and_cache
from kernelcut._ops.cache import nvfp4, reference

E4M3 = torch.float8_e4m3fn


def one_row(values, cache, device, kind="auto", scale=1.0):
    key = torch.tensor(values, dtype=torch.float32, device=device).view(1, 1, -1)
    cache, scale = cache.to(device), torch.as_tensor(scale, device=device)
    reshape_and_cache(key, None, cache, None, torch.tensor([0], device=device), kind, scale)
    return cache.cpu().flatten(), scale.cpu().flatten()


def test_int8_rounds_to_even_and_saturates(device):
    values = [1, 3, -1, -3, 5.2, 254, 999, -999, math.inf, math.nan]
    cache, _ = one_row(values, torch.zeros(1, 1, 1, 10, dtype=torch.int8), device, scale=2.0)
    assert cache.tolist() == [0, 2, 0, -2, 3, 127, 127, -128, 127, 0]


@pytest.mark.parametrize(("dtype", "largest"), [(torch.int8, 127), (E4M3, 448)])
def test_a_found_scale_takes_the_largest_value_to_the_dtypes(device, dtype, largest):
    cache = torch.zeros(1, 1, 1, 3, dtype=dtype)
    cache, scale = one_row([-4 * largest, 8, 0], cache, device, scale=[[[math.nan]]])
    assert (cache.float().tolist(), scale.tolist()) == ([-largest, 2, 0], [4])


def test_a_row_of_zeros_stays_zeros(device):
    cache, scale = one_row([0, 0], torch.ones(1, 1, 1, 2).to(E4M3), device, scale=[[[math.nan]]])
    assert (cache.float() * scale).tolist() == [0, 0]


def test_nvfp4_takes_a_blocks_largest_value_to_6(device):
    values = [6, 5, 3.5, 2.5, 1.75, 1.25, 0.75, 0.25, -6, -5.1, -3.4, -2.6, -1.7, -1.3, -0.7, 0.3]
    cache = torch.zeros(1, 1, 1, 9, dtype=torch.uint8)
    cache, _ = one_row([8 * value for value in values], cache, device, "nvfp4", 4.0)
    assert cache.tolist() == [0x67, 0x46, 0x24, 0x02, 0xFF, 0xDD, 0xBB, 0x19, 0x40]


def caches(kind, head_dim, device):
    """Head-major, with room for 3 pages of 5 tokens of 2 heads."""
    dtype = {"fp8_per_token_head": E4M3, "nvfp4": torch.uint8}.get(kind, torch.int8)
    row = nvfp4.row_bytes(head_dim) if kind == "nvfp4" else head_dim
    both = torch.full((2, 3, 2, 5, row), 9, dtype=torch.uint8, device=device).view(dtype)
    shape = (2, 3, 5, 2) if kind.endswith("per_token_head") else (2, 2)
    return both.transpose(2, 3), torch.full(shape, 0.03, device=device)


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize(
    ("kind", "head_dim"),
    [("int8", 64), ("int8_per_token_head", 20), ("fp8_per_token_head", 128), ("nvfp4", 96)],
)
def test_against_the_reference(device, kind, head_dim, compiled):
    new = torch.randn(2, 7, 2, head_dim, dtype=torch.bfloat16, device=device)
    new[:, 3, 0, 5] = math.nan
    slots = torch.tensor([14, -1, 0, 7, 3, 9], device=device)
    (got, got_scales), (wanted, wanted_scales) = (caches(kind, head_dim, device) for _ in range(2))
    torch.compiler.reset()
    write = torch.compile(
        reshape_and_cache, fullgraph=True, backend="aot_eager", disable=not compiled
    )
    write(*new, *got, slots, kind, *got_scales)
    for side in range(2):
        reference.write(new[side], wanted[side], slots, wanted_scales[side])
    assert torch.equal(got_scales, wanted_scales)
    if kind == "nvfp4":
        got, wanted = (nvfp4.unpack(*nvfp4.split(both[1])) for both in (got, wanted))
    torch.testing.assert_close(got.float(), wanted.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("kind", "scale", "error", "message"),
    [
        ("int8", None, ValueError, "k_scale must be a tensor when key_cache is quantised"),
        ("int8", torch.ones(3, 5, 1), ValueError, r"k_scale must have shape \[3, 5, 2\]"),
        ("int8", torch.ones(3, 5, 2).half(), TypeError, "k_scale must be torch.float32 to take"),
        ("nvfp4", torch.ones(3, 5, 2), ValueError, "k_scale must not have a scale for each token"),
    ],
)
def test_a_bad_scale_is_named(device, kind, scale, error, message):
    key, slots = torch.zeros(1, 2, 32, device=device), torch.tensor([0], device=device)
    cache, scale = caches(kind, 32, device)[0][0], scale if scale is None else scale.to(device)
    with pytest.raises(error, match=message):
        reshape_and_cache(key, None, cache, None, slots, kind, scale)
