"""The writes and gathers of DeepSeek's caches, against bytes that are laid out by hand."""

import struct

import pytest
import torch
from tensors import ints

import kernelcut
from kernelcut._ops.scaled_cache import verify
from kernelcut.codegen.families.cache import scaled

ONE, LARGEST, MINUS_TWO_BF16 = 0x38, 0x7E, [0x00, 0xC0]


def unwritten(device, *shape):
    return torch.full(shape, 9, dtype=torch.uint8, device=device)


def groups(device, maxima, size):
    """Each group is its maximum, and then 1/448 of that."""
    values = torch.tensor(maxima, device=device)[:, None].repeat(1, size) / 448
    values[:, 0] *= 448
    return values.view(1, -1).bfloat16()


def test_a_row_of_656_bytes(device):
    cache, rope = unwritten(device, 2, 4, 656), torch.full((1, 64), -2.0, device=device).bfloat16()
    latent = groups(device, [448.0, 896.0, 56.0, 1792.0], 128)
    kernelcut.concat_and_cache_mla(latent, rope, cache, ints([6], device), "fp8_ds_mla", None)
    row = ([LARGEST] + [ONE] * 127) * 4 + [*struct.pack("4f", 1, 2, 0.125, 4)] + MINUS_TWO_BF16 * 64
    assert cache.flatten().tolist() == [9] * 6 * 656 + row + [9] * 656

    back = latent.new_zeros(1, 576)
    where = ints([[1]], device), ints([0], device), 1, ints([2], device)
    kernelcut.cp_gather_and_upconvert_fp8_kv_cache(cache, back, *where)
    assert back.equal(torch.cat([latent, rope], 1))


def test_the_descales_of_656_byte_rows_are_rounded_up_as_vllms_are(device):
    cache, rope = unwritten(device, 1, 1, 656), torch.zeros(1, 64, device=device).bfloat16()
    latent = groups(device, [1344.0, 450.0, 1e-3, 0.0], 128)
    kernelcut.concat_and_cache_mla(latent, rope, cache, ints([0], device), "fp8_ds_mla")
    assert cache[0, 0, 512:528].view(torch.float32).tolist() == [4, 2, 2**-13, 2**-13]


def test_a_page_of_584_bytes_a_token(device):
    cache = unwritten(device, 1, 2 * 576 + 576)  # padded, as vLLM's is
    latent = groups(device, [448.0 * 2.0**power for power in range(-3, 4)], 64)
    k = torch.cat([latent, latent.new_full((1, 64), -2)], 1)
    kernelcut.quantize_and_insert_k_cache(k, cache, ints([1], device), block_size=2)
    row = ([LARGEST] + [ONE] * 63) * 7 + MINUS_TWO_BF16 * 64
    assert cache[0].tolist() == [9] * 576 + row + [9] * 8 + [*range(124, 131), 0] + [9] * 560

    out = k.new_zeros(1, 3, 512)
    where = ints([2], device), ints([1], device), ints([[0]], device)
    kernelcut.dequantize_and_gather_k_cache(out, cache, *where, block_size=2, offset=1)
    assert out[0].equal(torch.cat([0 * k, k, 0 * k]))


def test_a_row_of_528_bytes(device):
    cache = unwritten(device, 2, 4, 528)
    k = groups(device, [448.0 * 2.0**power for power in range(-8, 8)], 32)
    kernelcut.quantize_and_insert_k_cache(k, cache, ints([6], device))
    row = ([LARGEST] + [ONE] * 31) * 16 + [*range(119, 135)]
    assert cache.flatten().tolist() == [9] * 6 * 528 + row + [9] * 528

    out, pages = k.new_zeros(1, 1, 512), cache[:, :, None]
    where = ints([3], device), ints([1], device), ints([[1]], device)
    kernelcut.dequantize_and_gather_k_cache(out, cache, *where, block_size=4, offset=0)
    assert out[0].equal(k)
    assert kernelcut.sparse_attention(0 * out, pages, pages, ints([[6]], device))[0].equal(k)


def test_a_model_with_no_rope_dims_stores_zeros_for_them(device):
    cache, slots = unwritten(device, 1, 2, 656), ints([0, 1], device)
    latent = torch.tensor([0.0, 1.0], device=device).bfloat16()[:, None].repeat(1, 512)
    kernelcut.concat_and_cache_mla(latent, latent[:, :0], cache, slots, "fp8_ds_mla")
    assert not cache[..., 528:].any()

    q, operands = latent[None, 1:] / 16, (cache[:, :, None], cache[:, :, None], slots[None])
    weight = torch.tensor(32 * 512**-0.5).sigmoid().item()
    for out in (
        kernelcut.sparse_attention(q, *operands),
        kernelcut.sparse_attention(q[..., :0], *operands, q_v=q),
    ):
        assert out.flatten().tolist() == pytest.approx([weight] * 512, abs=2**-8)


@pytest.mark.parametrize("room", [63, 65, 256])
def test_flat_pages_of_an_unusual_size_need_their_block_size(device, room):
    cache, slots = unwritten(device, 4, room * 584), ints([70], device)
    k = torch.ones(1, 512, device=device).bfloat16()
    with pytest.raises(ValueError, match=f"block_size must be given.* room for {room} tokens"):
        kernelcut.quantize_and_insert_k_cache(k, cache, slots)
    kernelcut.quantize_and_insert_k_cache(k, cache.view(4, room, 584), slots)
    assert (cache != 9).nonzero()[0].tolist() == [70 // room, 70 % room * 576]


@pytest.mark.parametrize(
    ("name", "scale", "codes"), [(None, 3, [LARGEST, ONE]), ("ue8m0", 4, [0x7A, 0x34])]
)
def test_a_page_of_the_indexer(device, name, scale, codes):
    cache, k = unwritten(device, 1, 2, 132), groups(device, [1344.0], 128)
    kernelcut.indexer_k_quant_and_cache(k, cache, ints([0], device), 128, name)
    key = codes[:1] + codes[1:] * 127
    assert cache.flatten().tolist() == key + [9] * 128 + [*struct.pack("f", scale)] + [9] * 4

    keys, scales = unwritten(device, 2, 128), torch.zeros(2, device=device)
    where = ints([[0]], device), ints([0, 1], device)
    kernelcut.cp_gather_indexer_k_quant_cache(cache, keys, scales, *where)
    assert (keys.tolist(), scales.tolist()) == ([key, [9] * 128], [scale, 0])


def test_a_token_of_zeros_is_read_as_zeros(device):
    cache, row = unwritten(device, 1, 1, 656), torch.zeros(1, 576, device=device).bfloat16()
    kernelcut.concat_and_cache_mla(*row.split([512, 64], 1), cache, ints([0], device), "fp8_ds_mla")
    pages = cache[:, :, None]
    assert not kernelcut.sparse_attention(row[None] + 1, pages, pages, ints([[0]], device)).any()


def test_the_reference_serves_the_same_calls(monkeypatch):
    for call in scaled.CALLS:
        monkeypatch.setattr(kernelcut._C, call.name, lambda *_: NotImplemented)
    assert [fault for check in verify.checks("cpu") for fault in check.run()] == []


def write_call():
    return kernelcut.concat_and_cache_mla, {
        "kv_c": torch.zeros(2, 512).bfloat16(),
        "k_pe": torch.zeros(2, 64).bfloat16(),
        "kv_cache": unwritten("cpu", 2, 4, 656),
        "slot_mapping": torch.tensor([0, 7]),
        "kv_cache_dtype": "fp8_ds_mla",
    }


def gather_call():
    return kernelcut.cp_gather_and_upconvert_fp8_kv_cache, {
        "src_cache": unwritten("cpu", 2, 4, 656),
        "dst": torch.zeros(5, 576).bfloat16(),
        "block_table": ints([[0], [1]], "cpu"),
        "workspace_starts": ints([0, 3], "cpu"),
        "batch_size": 2,
    }


def indexer_call():
    return kernelcut.indexer_k_quant_and_cache, {
        "k": torch.zeros(1, 128),
        "kv_cache": unwritten("cpu", 2, 4, 132),
        "slot_mapping": torch.tensor([0]),
    }


@pytest.mark.parametrize(
    ("make", "name", "change", "message"),
    [
        (write_call, "kv_c", lambda x: x[:, :448], r"kv_c must have shape \[2, 512\]"),
        (write_call, "k_pe", lambda x: x.half(), "k_pe must have the dtype of kv_c"),
        (write_call, "k_pe", lambda _: None, "k_pe must be a torch.Tensor"),
        (write_call, "kv_cache", lambda x: x[..., :576], r"kv_cache must .* page size, 656\]"),
        (write_call, "kv_cache", lambda x: x[..., :528], r"kv_cache must .* page size, 656\]"),
        (write_call, "kv_cache", lambda x: x.bfloat16(), "kv_cache must be torch.uint8"),
        (write_call, "kv_cache_dtype", lambda _: "fp8", "kv_cache must have rows of 576"),
        (write_call, "slot_mapping", lambda x: x + 1, r"8 slots of kv_cache.*\[1\] = 8"),
        (gather_call, "dst", lambda x: x.half(), "dst must be torch.bfloat16"),
        (gather_call, "block_table", lambda x: x + 1, r"below 2; got 2 at \[1, 0\]"),
        (gather_call, "workspace_starts", lambda x: x * 0, "1 pages for key 4 of sequence 1"),
        (gather_call, "workspace_starts", lambda x: x.flip(0), "workspace_starts must be from 3"),
        (gather_call, "batch_size", lambda _: 3, r"block_table must have shape \[3, "),
        (gather_call, "host_cache", lambda _: torch.zeros(1), "gathers no rows from the host"),
        (indexer_call, "quant_block_size", lambda _: 48, "quant_block_size must be 32, 64 or 128"),
        (indexer_call, "kv_cache_dtype", lambda _: "mxfp8", "must be 'ue8m0' or None"),
        (indexer_call, "kv_cache", lambda x: x[:, ::2], "kv_cache must be contiguous within each"),
    ],
)
def test_a_bad_argument_is_named_and_nothing_is_written(make, name, change, message):
    function, arguments = make()
    tensors = {key: value for key, value in arguments.items() if isinstance(value, torch.Tensor)}
    before = {key: value.clone() for key, value in tensors.items()}
    with pytest.raises((ValueError, TypeError), match=message):
        function(**arguments | {name: change(arguments.get(name))})
    assert all(tensors[key].equal(value) for key, value in before.items())
