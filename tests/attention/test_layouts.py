"""Tensors as engines really store them, and sizes past 32 bits or a grid's usual limits."""

import pytest
import torch
from attention_helpers import assert_right, random_call


def token_major(k, v):
    return torch.stack([k, v]).unbind()


def head_major(k, v):
    return torch.stack([k, v]).transpose(2, 3).contiguous().transpose(2, 3).unbind()


def interleaved_by_page(k, v):
    return torch.stack([k, v], dim=1).unbind(1)


def cross_layer(k, v):
    layer = torch.stack([k, v], dim=1)
    return torch.stack([layer.flip(0), layer, layer.flip(1)], dim=1)[:, 1].unbind(1)


def joined_rows(k, v):
    return torch.cat([k, v], dim=-1).transpose(1, 2).contiguous().transpose(1, 2).chunk(2, dim=-1)


def unlike_each_other(k, v):
    return head_major(k, v)[0], joined_rows(k, v)[1]


@pytest.mark.parametrize(
    "store",
    [token_major, head_major, interleaved_by_page, cross_layer, joined_rows, unlike_each_other],
)
@pytest.mark.parametrize("layout", [1, 16, 128, "padded"])
@pytest.mark.parametrize("kv", ["bf16", "e4m3"])
def test_cache_layouts(device, store, layout, kv):
    call = random_call(device, dtypes=("bf16", kv, "bf16"), layout=layout, causal=True)
    stored = store(call["k"].view(torch.uint8), call["v"].view(torch.uint8))
    k, v = (x.view(call["k"].dtype) for x in stored)
    assert_right(call | {"k": k, "v": v})


def test_head_major_packed_tensors(device):
    call = random_call(device, causal=True)
    for name in ("q", "k", "v", "out"):
        call[name] = call[name].transpose(0, 1).contiguous().transpose(0, 1)
    assert_right(call)


@pytest.mark.parametrize("layout", ["packed", "padded", 16])
def test_kv_heads_expanded_with_stride_zero(device, layout):
    call = random_call(device, layout=layout)
    assert_right(call | {name: call[name][..., :1, :].expand_as(call[name]) for name in "kv"})


def test_one_cache_expanded_over_the_batch(device):
    call = random_call(device, layout="padded")
    assert_right(call | {name: call[name][1].expand_as(call[name]) for name in "kv"})


def test_sequences_that_share_pages(device):
    call = random_call(device, layout=16, causal=True)
    assert_right(call | {"block_table": call["block_table"][1].expand(4, -1)})


def test_pages_behind_the_window_may_be_freed(device):
    call = random_call(device, [(20, 500), (1, 500)], layout=16, causal=True, window=(100, 0))
    call["block_table"][:, :23] = -1
    assert_right(call)


def test_rows_at_any_address_on_the_cpu_and_a_clear_error_on_a_gpu(device):
    call = random_call(device, gaps=True)
    q = call["q"]
    shifted = q.new_empty(q.numel() + 1)[1:].view(q.shape).copy_(q)
    odd = q.new_empty(*q.shape[:2], 131)[..., :128].copy_(q)
    for moved, message in ((shifted, "start at a multiple of 16 bytes"), (odd, "multiples of 8")):
        if device == "cpu":
            assert_right(call | {"q": moved})
        else:
            with pytest.raises(ValueError, match=f"q must.*{message}"):
                assert_right(call | {"q": moved})


@pytest.mark.parametrize("layout", ["packed", "padded", 16])
def test_offsets_beyond_32_bits(device, layout):
    """Spreads q, k, v and out over one allocation, of which the CPU touches only a few pages."""
    call = random_call(device, [(20, 70), (1, 50), (30, 60)], layout=layout, causal=True)
    room = 1 << 17
    memory = torch.empty((1 << 31) + (1 << 29), dtype=torch.bfloat16, device=device)
    start = 0
    for name in ("q", "k", "v", "out"):
        tensor = call[name]
        stride = (len(memory) - 4 * room) // (len(tensor) - 1) // (4 * room) * 4 * room
        assert stride * (len(tensor) * 9 // 10) > 1 << 31 and tensor[0].numel() <= room
        strides = (stride, *tensor.stride()[1:])
        call[name] = memory.as_strided(tensor.shape, strides, start).copy_(tensor)
        start += room
    assert_right(call)


@pytest.mark.parametrize("most_queries", [1, 8, 40])
def test_over_a_thousand_sequences(device, most_queries):
    lengths = [(i * 7 % (most_queries + 1), i * 31 % 90) for i in range(1300)]
    call = random_call(device, lengths, heads=(2, 1), layout=16, causal=True)
    assert_right(call, sequences=[*range(0, 1300, 17), *range(1020, 1030), 1299])
    assert call["out"].isfinite().all()


def test_more_sequences_than_a_grid_has_rows(gpu):
    call = random_call(gpu, [(1, 5), (2, 3)] * 35000 + [(20, 30)], heads=(2, 1), layout=4)
    assert_right(call, sequences=[0, 1, 65535, 65536, 69999, 70000])
    assert call["out"].isfinite().all()


@pytest.mark.parametrize("kv", ["bf16", "e4m3"])
@pytest.mark.parametrize("splits", [0, 1, 200])
def test_decode_over_32k_keys(device, kv, splits):
    lengths = [(1, 32768), (4, 9001), (1, 3)]
    dtypes = ("bf16", kv, "bf16")
    assert_right(random_call(device, lengths, dtypes, heads=(4, 1), layout=16, num_splits=splits))


@pytest.mark.parametrize("layout", ["packed", 16])
def test_prefill_of_32k_tokens(gpu, layout):
    call = random_call(gpu, [(32768, 32768), (300, 20000)], layout=layout, causal=True)
    assert_right(call, rows=[*range(0, 33068, 127), 32767])
    assert call["out"].isfinite().all()
