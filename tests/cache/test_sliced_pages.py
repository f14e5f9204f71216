"""A page that ends in its rows' scales cannot be sliced, whichever op is given it."""

import pytest
import torch
from tensors import ints

import kernelcut

ONE = torch.tensor(1.0)
SLOT, TABLE, OFFSETS = ints([0], "cpu"), ints([[0]], "cpu"), ints([0, 1], "cpu")


def bf16(*shape):
    return torch.ones(shape, dtype=torch.bfloat16)


def attend_to_nvfp4(k, v=None):
    layout = {"max_seqlen_k": 1, "seqused_k": SLOT + 1, "block_table": TABLE}
    operands = bf16(1, 4, 128), k, k if v is None else v
    return kernelcut.flash_attn_varlen_func(
        *operands, 1, OFFSETS, **layout, k_descale=ONE, v_descale=ONE
    )


def write_nvfp4(k, v=None):
    new = bf16(1, k.shape[2], 128)
    kernelcut.reshape_and_cache(new, v if v is None else new, k, v, SLOT, "nvfp4", ONE, ONE)


def score(cache):
    q, weights = bf16(1, 1, 4, 128).to(torch.float8_e4m3fn), torch.ones(1, 4)
    kernelcut.fp8_paged_mqa_logits(q, cache, weights, SLOT + 1, TABLE, None, 8)


def gather_index_keys(cache):
    keys, scales = torch.empty(1, 128, dtype=torch.uint8), torch.empty(1)
    kernelcut.cp_gather_indexer_k_quant_cache(cache, keys, scales, TABLE, OFFSETS)


def gather_rows(cache):
    kernelcut.dequantize_and_gather_k_cache(
        bf16(1, 1, 512), cache, SLOT + 1, None, TABLE, cache.shape[1], 0
    )


OPS = {
    "NVFP4 attention": ((2, 72), attend_to_nvfp4),
    "NVFP4 write": ((2, 72), write_nvfp4),
    "logits": ((1, 132), score),
    "index key write": (
        (132,),
        lambda k: kernelcut.indexer_k_quant_and_cache(bf16(1, 128), k, SLOT),
    ),
    "index key gather": ((132,), gather_index_keys),
    "sparse": ((1, 584), lambda k: kernelcut.sparse_attention(bf16(1, 1, 512), k, k, TABLE)),
    "row write": ((584,), lambda k: kernelcut.quantize_and_insert_k_cache(bf16(1, 512), k, SLOT)),
    "row gather": ((584,), gather_rows),
}


@pytest.mark.parametrize("pages", [1, 3])
@pytest.mark.parametrize("tokens", [slice(8), slice(8, None), slice(1)], ids=str)
@pytest.mark.parametrize("name", OPS)
def test_a_slice_of_each_page_is_refused(name, tokens, pages):
    slot, op = OPS[name]
    with pytest.raises(ValueError, match="must have whole pages"):
        op(torch.zeros(pages, 16, *slot, dtype=torch.uint8)[:, tokens])


@pytest.mark.parametrize(
    ("write", "read"),
    [("NVFP4 write", "NVFP4 attention"), ("index key write", "logits"), ("row write", "sparse")],
)
def test_a_slice_is_refused_where_torch_keeps_no_base(write, read):
    with torch.inference_mode():
        slot, op = OPS[read]
        cache = torch.zeros(3, 16, *slot, dtype=torch.uint8)
        OPS[write][1](cache)
        op(cache[::2])
        with pytest.raises(ValueError, match="must have whole pages"):
            op(cache[:, :8])


@pytest.mark.parametrize("page_size", [1, 16])
@pytest.mark.parametrize("name", OPS)
def test_whole_pages_may_lie_apart(name, page_size):
    slot, op = OPS[name]
    layers = torch.zeros(4, 2, page_size, *slot, dtype=torch.uint8)
    op(layers[:, 1])
    op(layers[:, 0].clone()[::2])


@pytest.mark.parametrize("op", [attend_to_nvfp4, write_nvfp4])
def test_some_heads_of_nvfp4_pages_are_refused_unless_v_has_the_rest(op):
    k, v = torch.zeros(2, 3, 4, 16, 72, dtype=torch.uint8).transpose(2, 3)
    with pytest.raises(ValueError, match="must have whole pages"):
        op(k[:, :, :2], v[:, :, :2])
    op(k[:, :, :2], k[:, :, 2:])
