"""MLA layers, dense and sparse, in the forms that no small model on a CPU reaches."""

from types import SimpleNamespace

import pytest
import torch
from layers import (
    HEADS,
    KEYS,
    PAGE,
    PAGES,
    QUERIES,
    TOKENS,
    assert_attends,
    held_by,
    ints,
    normal,
    rounded,
    scales,
    slots,
    step,
)
from python_only_platform import CALLS

from kernelcut import KernelNotBuiltError
from kernelcut.integrations.vllm._latent import Decodes, KernelcutLatentImpl
from kernelcut.integrations.vllm._ranks import LocalKeys, Share
from kernelcut.integrations.vllm._sparse import KernelcutSparseImpl

STEPS_BACK = 3 * torch.arange(10)  # from a token to the keys that are chosen for it

pytestmark = pytest.mark.usefixtures("model_being_built")


def latent_layer(**changes):
    heads = {"num_heads": HEADS, "head_size": 576, "scale": 0.05, "num_kv_heads": 1}
    dims = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64}
    dims |= {"qk_head_dim": 192, "v_head_dim": 128}
    unused = ("alibi_slopes", "sliding_window", "logits_soft_cap", "kv_sharing_target_layer_name")
    others = dict.fromkeys((*unused, "q_lora_rank", "kv_b_proj"))
    return heads | dims | others | {"kv_cache_dtype": "auto", "attn_type": "decoder"} | changes


def latent_cache(impl, rows, layer):
    width = 656 if impl.kv_cache_dtype == "fp8_ds_mla" else impl.head_size
    dtype = torch.bfloat16 if impl.kv_cache_dtype == "auto" else torch.uint8
    cache = torch.zeros(PAGES, PAGE, width, dtype=dtype)
    for index, each in enumerate(rows):
        parts, where = (each[:, 0, :512], each[..., 512:]), slots(index, len(each))
        impl.do_kv_cache_update(*parts, cache, where, impl.kv_cache_dtype, layer._k_scale)
    return cache


def exact_in_fp8(tokens, width=576):
    """Under a scale of 2^-7, which is also what each group's largest value asks for."""
    rows = rounded(normal(tokens, 1, width).clamp(-3.5, 3.5), 2**-7).bfloat16()
    rows[..., ::128] = 3.5
    return rows


def sparse_layer(**changes):
    indices = torch.full((64, 12), -1, dtype=torch.int32)
    positions = [p for n, count in zip(KEYS, QUERIES, strict=True) for p in range(n - count, n)]
    indices[: len(positions), :10] = (ints(positions)[:, None] - STEPS_BACK).clamp(min=-1)
    indexer = SimpleNamespace(topk_indices_buffer=indices)
    return KernelcutSparseImpl(**latent_layer(indexer=indexer, **changes))


def sparse_batch(share=None, lengths=KEYS):
    whole = step()
    return SimpleNamespace(
        query_start_loc=whole.query_start_loc,
        block_table=whole.block_table_tensor,
        held_seq_lens=ints([*lengths, 0]),
        num_prefills=0,
        share=share,
    )


def decodes(lengths=KEYS, **more):
    whole = step()
    sizes = whole.query_start_loc, whole.max_query_len, whole.max_seq_len
    decode = Decodes(whole.block_table_tensor, ints([*lengths, 0]), None, *sizes, **more)
    return SimpleNamespace(decode=decode, causal=True)


def is_chosen(sequence, p, j):
    return torch.isin(p - j, STEPS_BACK)


def assert_right(out, q, rows, **meaning):
    assert_attends(out, q, rows, [each[..., :512] for each in rows], 0.05, **meaning)


def merged(parts):
    outs, lses = map(torch.stack, zip(*parts, strict=True))
    return (outs * lses.softmax(0)[..., None]).sum(0)


@pytest.mark.parametrize("rope", [64, 0])
@pytest.mark.parametrize("cache_dtype", ["auto", "fp8", "fp8_ds_mla"])
def test_a_sparse_layer(cache_dtype, rope):
    width = 512 + rope
    impl = sparse_layer(kv_cache_dtype=cache_dtype, qk_rope_head_dim=rope, head_size=width)
    rows, q, layer = (
        [exact_in_fp8(n, width) for n in KEYS],
        normal(TOKENS, HEADS, width),
        scales(2**-7),
    )
    cache = latent_cache(impl, rows, layer)
    out, _ = impl.forward_mqa(q.split([512, rope], -1), cache, sparse_batch(), layer)
    assert_right(out, q, rows, sees=is_chosen)


@pytest.mark.parametrize("is_sparse", [False, True])
def test_sinks_reach_every_token(is_sparse):
    sinks = torch.zeros(HEADS, dtype=torch.float32)
    impl = (
        sparse_layer(sinks=sinks) if is_sparse else KernelcutLatentImpl(**latent_layer(sinks=sinks))
    )
    assert not (impl.supports_dense_mha_prefill if is_sparse else impl.expands_prompts)
    sinks.copy_(3 + normal(HEADS))
    rows, q, layer = [normal(n, 1, 576) for n in KEYS], normal(TOKENS, HEADS, 576), scales()
    batch, meaning = (sparse_batch(), {"sees": is_chosen}) if is_sparse else (decodes(), {})
    out, _ = impl.forward_mqa(q, latent_cache(impl, rows, layer), batch, layer)
    assert_right(out, q, rows, sinks=sinks.double(), **meaning)


def test_batch_invariance_in_a_sparse_layer(monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    impl, rows = sparse_layer(), [normal(n, 1, 576) for n in KEYS]
    cache = latent_cache(impl, rows, scales())
    impl.forward_mqa(normal(TOKENS, HEADS, 576), cache, sparse_batch(), scales())
    assert CALLS[-1]["num_splits"] == 1 and not impl.supports_dense_mha_prefill


@pytest.mark.parametrize("interleave", [1, 16])
def test_a_sparse_layer_shared_out_among_ranks(interleave):
    impl, layer, parts = sparse_layer(), scales(), []
    impl.need_to_return_lse_for_decode = True
    rows, q = [normal(n, 1, 576) for n in KEYS], normal(TOKENS, HEADS, 576)
    for rank in range(2):
        held = [each[held_by(rank, len(each), interleave)] for each in rows]
        batch = sparse_batch(Share(2, rank, interleave), map(len, held))
        parts.append(impl.forward_mqa(q, latent_cache(impl, held, layer), batch, layer))
    assert_right(merged(parts), q, rows, sees=is_chosen)


def test_an_fp8_latent_cache_shared_out_among_ranks():
    impl, layer, parts = (
        KernelcutLatentImpl(**latent_layer(kv_cache_dtype="fp8")),
        scales(2**-7),
        [],
    )
    impl.need_to_return_lse_for_decode = True
    rows, q = [exact_in_fp8(n) for n in KEYS], normal(TOKENS, HEADS, 576)
    for rank in range(2):
        held = [each[rank::2] for each in rows]
        keys = LocalKeys(Share(2, rank, 1), ints([*map(len, held), 0]), step().seq_lens, {})
        batch = decodes(map(len, held), local_keys=keys)
        parts.append(impl.forward_mqa(q, latent_cache(impl, held, layer), batch, layer))
    assert_right(merged(parts), q, rows)


def test_a_layer_names_every_kernel_that_it_lacks():
    torch.set_default_dtype(torch.float16)
    with pytest.raises(KernelNotBuiltError) as caught:
        KernelcutLatentImpl(**latent_layer(qk_nope_head_dim=384, qk_head_dim=448))
    assert "576/512" in caught.value.select and "448/128" in caught.value.select


def test_a_window_is_refused_as_the_layer_is_built():
    with pytest.raises(ValueError, match="sliding_window in an MLA layer"):
        KernelcutLatentImpl(**latent_layer(sliding_window=9))
