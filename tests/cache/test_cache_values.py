"""Cache writes whose right results are known without the reference."""

import math

import pytest
import torch

from kernelcut import flash_attn_varlen_func, reshape_and_cache

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
FP8 = pytest.mark.parametrize("fp8", [E4M3, E5M2], ids=str)


def as_stored(values, dtype, scale=1.0, head_dim=32, kv_cache_dtype="auto"):
    """What a cache of `dtype` holds once a vector of values has been written to it."""
    key = values.view(-1, 1, head_dim)
    cache = torch.empty(1, *key.shape, dtype=dtype, device=key.device)
    slots, scale = torch.arange(len(key), device=key.device), torch.tensor(scale, device=key.device)
    reshape_and_cache(key, None, cache, None, slots, kv_cache_dtype, scale)
    return cache.flatten()


def assert_same(got, wanted):
    torch.testing.assert_close(got.float(), wanted.float(), rtol=0, atol=0, equal_nan=True)
    assert ((got.float().signbit() == wanted.float().signbit()) | got.float().isnan()).all()


def every_value(dtype, device):
    return torch.arange(-(2**15), 2**15, dtype=torch.int16, device=device).view(dtype)


@pytest.mark.parametrize("index_type", [torch.int32, torch.int64], ids=str)
def test_tokens_land_in_their_slots_and_nowhere_else(device, index_type):
    """The last token is padding, and has no slot."""
    key = torch.arange(1.0, 6, device=device)[:, None, None].repeat(1, 2, 16)
    k_cache, v_cache = (torch.zeros(3, 4, 2, dim, device=device) for dim in (16, 8))
    slots = torch.tensor(
        [11, -1, 0, 6], dtype=index_type, device=device
    )  # the last token is padding
    assert reshape_and_cache(key, -key[..., :8], k_cache, v_cache, slots) is None
    wanted = torch.tensor([[3.0, 0, 0, 0], [0, 0, 4, 0], [0, 0, 0, 1]], device=device)
    assert (k_cache == wanted[..., None, None]).all()
    assert (v_cache == -wanted[..., None, None]).all()


@pytest.mark.parametrize("head_dim", [1, 32])
@pytest.mark.parametrize("source", [torch.float16, torch.bfloat16], ids=str)
@FP8
def test_every_16_bit_value_rounds_as_in_torch_and_saturates(device, source, fp8, head_dim):
    values, largest = every_value(source, device), torch.finfo(fp8).max
    wanted = values.float().clamp(-largest, largest).to(fp8)
    assert_same(as_stored(values, fp8, head_dim=head_dim), wanted)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_fp32_rounds_as_in_torch_on_both_sides_of_every_tie(device, dtype):
    exact = every_value(dtype, device).double()
    ties = ((exact + exact.roll(1)) / 2).float()
    extremes = torch.tensor([65519.9, 65520, 3.4e38, math.inf], device=device)
    values = [ties, ties.nextafter(2 * ties), ties.nextafter(0 * ties), extremes, -extremes]
    assert_same(as_stored(torch.cat(values), dtype, head_dim=8), torch.cat(values).to(dtype))


@FP8
def test_scales_divide_by_head_and_by_token(device, fp8):
    key = torch.full((2, 2, 8), 6.0, device=device)
    caches = torch.empty(2, 1, 2, 2, 8, dtype=fp8, device=device)
    by_head, by_token = (
        torch.tensor([2, 0.5], device=device),
        torch.tensor([[3], [0.25]], device=device),
    )
    reshape_and_cache(key, key, *caches, torch.arange(2, device=device), "auto", by_head, by_token)
    assert caches.float()[:, 0, ..., 0].tolist() == [[[3, 12], [3, 12]], [[2, 2], [24, 24]]]


@pytest.mark.parametrize(("name", "fp8"), [("fp8", E4M3), ("fp8_e4m3", E4M3), ("fp8_e5m2", E5M2)])
def test_a_uint8_cache_holds_the_named_dtype(device, name, fp8):
    values = torch.randn(64, device=device)
    as_bytes = as_stored(values, torch.uint8, 0.5, kv_cache_dtype=name)
    assert_same(as_bytes.view(fp8), (2 * values).to(fp8))


@FP8
def test_a_scale_applies_only_when_quantising(device, fp8):
    codes = torch.arange(256, device=device).to(torch.uint8)
    assert torch.equal(as_stored(codes.view(fp8), fp8, 4.0).view(torch.uint8), codes)
    assert torch.equal(as_stored(codes.half(), torch.bfloat16, 4.0), codes.bfloat16())


def test_a_latent_and_its_rope_fill_one_row_of_an_mla_cache(device):
    latent, rope = (torch.randn(3, 1, dim).to(device, torch.bfloat16) for dim in (512, 64))
    cache = torch.zeros(2, 64, 1, 576, dtype=torch.bfloat16, device=device)
    slots = torch.tensor([127, 0, 64], device=device)
    reshape_and_cache(latent, rope, cache[..., :512], cache[..., 512:], slots)
    assert torch.equal(cache.flatten(0, 1)[slots], torch.cat([latent, rope], dim=-1))


def test_pages_are_found_past_two_to_the_32_bytes(device):
    """Only the few pages that are touched take memory on the CPU."""
    stride = 2**30 + 8
    storage = torch.empty(2 * stride + 16, dtype=torch.bfloat16, device=device)
    cache = storage.as_strided((3, 2, 1, 8), (stride, 8, 8, 1))
    key = torch.randn(1, 1, 8).to(cache)
    reshape_and_cache(key, None, cache, None, torch.tensor([5], device=device))
    assert torch.equal(cache[2, 1], key[0])


def test_attention_reads_back_what_was_written(device):
    """A query that sees a single key returns its value."""
    key, value = torch.randn(2, 1, 2, 128).to(device, torch.bfloat16)
    caches = torch.zeros(2, 4, 16, 2, 128, dtype=E4M3, device=device)
    scale = torch.tensor(0.125, device=device)
    reshape_and_cache(key, value, *caches, torch.tensor([48], device=device), "fp8", scale, scale)
    starts, table = (torch.tensor(x, dtype=torch.int32, device=device) for x in ([0, 1], [[3]]))
    paging = {"seqused_k": starts[1:], "block_table": table, "k_descale": scale, "v_descale": scale}
    out = flash_attn_varlen_func(key, *caches, 1, starts, 1, **paging)
    assert_same(out, (value / scale).to(E4M3).float() * scale)
