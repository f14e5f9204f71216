import inspect
from itertools import accumulate

import pytest
import torch
from compat_helpers import DIM, HEADS, KV_HEADS, assert_attends, normal
from tensors import assert_same_bits, ints

from kernelcut import compat

TAIL = "softmax_scale causal window_size softcap alibi_slopes deterministic return_attn_probs"
ORDERS = {
    "flash_attn_func": f"q k v dropout_p {TAIL}",
    "flash_attn_varlen_func": "q k v cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k "
    f"dropout_p {TAIL} block_table",
    "flash_attn_qkvpacked_func": f"qkv dropout_p {TAIL}",
    "flash_attn_kvpacked_func": f"q kv dropout_p {TAIL}",
    "flash_attn_varlen_qkvpacked_func": f"qkv cu_seqlens max_seqlen dropout_p {TAIL}",
    "flash_attn_varlen_kvpacked_func": "q kv cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k "
    f"dropout_p {TAIL}",
    "flash_attn_with_kvcache": "q k_cache v_cache k v rotary_cos rotary_sin cache_seqlens "
    "cache_batch_idx cache_leftpad block_table softmax_scale causal window_size softcap "
    "rotary_interleaved alibi_slopes num_splits return_softmax_lse",
}
OPTIONS = [
    {},
    {"causal": True},
    {"window_size": (5, 2), "softcap": 3.0, "softmax_scale": 0.3},
    {"causal": True, "attention_chunk": 7},
]


@pytest.mark.parametrize("name", ORDERS)
def test_positional_arguments_are_in_upstreams_order(name):
    parameters = inspect.signature(getattr(compat, name)).parameters.values()
    assert [p.name for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD] == ORDERS[name].split()


def batched(device, queries=20, keys=33, dim=DIM, dtype=torch.bfloat16):
    q = normal(device, 3, queries, HEADS, dim, dtype=dtype)
    return q, *normal(device, 2, 3, keys, KV_HEADS, dim, dtype=dtype)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize(("queries", "keys"), [(1, 70), (20, 33), (33, 20)])
def test_batched(device, queries, keys, options):
    q, k, v = batched(device, queries, keys)
    slopes = torch.rand(3, HEADS, device=device)
    out, lse, mask = compat.flash_attn_func(
        q, k, v, alibi_slopes=slopes, return_attn_probs=True, **options
    )
    assert (out.shape, lse.shape, mask.numel()) == (q.shape, (3, HEADS, queries), 0)
    for b in range(3):
        assert_attends(out[b], lse[b], q[b], k[b], v[b], alibi_slopes=slopes[b], **options)
    assert_same_bits(compat.flash_attn_func(q, k, v, alibi_slopes=slopes, **options), out)


def test_any_strides(device):
    tensors = batched(device)
    wanted = compat.flash_attn_func(*tensors)
    for dims in ((1, 2), (0, 1), (2, 3)):
        stored = (each.transpose(*dims).contiguous().transpose(*dims) for each in tensors)
        assert_same_bits(compat.flash_attn_func(*stored), wanted)


def test_a_head_dim_that_is_no_multiple_of_8(device):
    q, k, v = batched(device, dim=59)
    out = compat.flash_attn_func(q, k, v)
    assert out.shape == q.shape
    assert_attends(out[1], None, q[1], k[1], v[1])


def test_fp8_with_a_descale_for_each_sequence(device):
    q, k, v = batched(device, dtype=torch.float8_e4m3fn)
    descales = {f"{name}_descale": torch.rand(3, KV_HEADS, device=device) for name in "qkv"}
    out = compat.flash_attn_func(q, k, v, **descales)
    for b in range(3):
        assert_attends(out[b], None, q[b], k[b], v[b], **{n: d[b] for n, d in descales.items()})


def test_fp8_with_no_descales_has_descales_of_1(device):
    q, k, v = batched(device, dtype=torch.float8_e4m3fn)
    descales = {f"{name}_descale": torch.ones(3, KV_HEADS, device=device) for name in "qkv"}
    assert_same_bits(compat.flash_attn_func(q, k, v), compat.flash_attn_func(q, k, v, **descales))


def test_a_window_given_as_a_tensor(device):
    tensors = batched(device)
    got = compat.flash_attn_func(*tensors, window_size=torch.tensor([5, 2]))
    assert_same_bits(got, compat.flash_attn_func(*tensors, window_size=(5, 2)))


@pytest.mark.parametrize("dim", [DIM, 59])
def test_sglangs_keywords(device, dim):
    q, k, v = (each[0] for each in batched(device, dim=dim))
    out, sinks = torch.empty_like(q), normal(device, HEADS)
    lengths = *ints([[0, 20], [0, 33]], device), 20, 33
    got, lse = compat.flash_attn_varlen_func(
        q, k, v, *lengths, sinks=sinks, out=out, return_softmax_lse=True, ver=3
    )
    assert got is out
    assert_attends(out, lse, q, k, v, s_aux=sinks)


def test_stacked_operands(device):
    qkv = normal(device, 2, 20, 3, HEADS, DIM)
    options = 0.0, 0.3, True, (9, -1), 2.0, torch.rand(HEADS, device=device)
    wanted = compat.flash_attn_func(*qkv.unbind(2), *options)
    assert_same_bits(compat.flash_attn_qkvpacked_func(qkv, *options), wanted)
    assert_same_bits(compat.flash_attn_kvpacked_func(qkv[:, :, 0], qkv[:, :, 1:], *options), wanted)

    qkv, offsets = qkv.flatten(0, 1), ints([0, 7, 40], device)
    lengths = offsets, offsets, 33, 33
    wanted = compat.flash_attn_varlen_func(*qkv.unbind(1), *lengths, *options)
    assert_same_bits(compat.flash_attn_varlen_qkvpacked_func(qkv, offsets, 33, *options), wanted)
    got = compat.flash_attn_varlen_kvpacked_func(qkv[:, 0], qkv[:, 1:], *lengths, *options)
    assert_same_bits(got, wanted)
    with pytest.raises(ValueError, match=r"qkv must have shape \[tokens, 3, "):
        compat.flash_attn_varlen_qkvpacked_func(qkv[:, 1:], offsets, 33)


@pytest.mark.parametrize("shape", [(0, 4, 4), (2, 0, 4), (2, 4, 0)])
def test_empty_sizes(device, shape):
    batch, queries, keys = shape
    k = normal(device, batch, keys, KV_HEADS, DIM)
    q = normal(device, batch, queries, HEADS, DIM)
    assert_same_bits(compat.flash_attn_func(q, k, k), torch.zeros_like(q))


@pytest.mark.parametrize("used_q", [None, [12, 1, 0]], ids=str)
@pytest.mark.parametrize("used_k", [None, [17, 0, 9]], ids=str)
def test_packed(device, used_q, used_k):
    q_lens, k_lens = [20, 1, 5], [33, 40, 9]
    q, (k, v) = normal(device, 26, HEADS, DIM), normal(device, 2, 82, KV_HEADS, DIM)
    q_starts, k_starts = ([0, *accumulate(lengths)] for lengths in (q_lens, k_lens))
    slopes = torch.rand(3, HEADS, device=device)
    out, lse, _ = compat.flash_attn_varlen_func(
        *(q, k, v, ints(q_starts, device), ints(k_starts, device), 20, 40),
        *(0.0, None, True, (-1, -1), 0.0, slopes, False, True),
        seqused_q=used_q and ints(used_q, device),
        seqused_k=used_k and ints(used_k, device),
    )
    for b in range(3):
        rows = slice(q_starts[b], q_starts[b] + (used_q or q_lens)[b])
        keys = slice(k_starts[b], k_starts[b] + (used_k or k_lens)[b])
        if len(q[rows]):
            given = {"causal": True, "alibi_slopes": slopes[b]}
            assert_attends(out[rows], lse[:, rows], q[rows], k[keys], v[keys], **given)
        assert not out[rows.stop : q_starts[b + 1]].any()


def test_paged_takes_its_lengths_from_cu_seqlens_k(device):
    q, (k, v) = normal(device, 12, HEADS, DIM), normal(device, 2, 4, 16, KV_HEADS, DIM)
    offsets, table = ints([[0, 11, 12], [0, 20, 25]], device), ints([[3, 1], [2, -1]], device)
    out = compat.flash_attn_varlen_func(q, k, v, *offsets, 11, 20, block_table=table)
    for rows, pages, keys in ((slice(11), [3, 1], 20), (slice(11, 12), [2], 5)):
        held = (cache[pages].flatten(0, 1)[:keys] for cache in (k, v))
        assert_attends(out[rows], None, q[rows], *held)


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_both_compile_whole(device, dynamic):
    def both(q, k, v, offsets, used):
        packed = (each.flatten(0, 1) for each in (q, k, v))
        return (
            *compat.flash_attn_func(q, k, v, causal=True, return_attn_probs=True)[:2],
            compat.flash_attn_varlen_func(*packed, *offsets, 20, 33, seqused_k=used),
        )

    offsets = ints([[0, 20, 40, 60], [0, 33, 66, 99]], device)
    arguments = (*batched(device), offsets, ints([5, 33, 0], device))
    torch.compiler.reset()
    compiled = torch.compile(both, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for got, wanted in zip(compiled(*arguments), both(*arguments), strict=True):
        assert_same_bits(got, wanted)


@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_a_tensor_that_needs_a_gradient(device, name):
    call = dict(zip("qkv", batched(device), strict=True))
    wanted = compat.flash_attn_func(**call)
    call[name] = call[name].clone().requires_grad_()
    out = compat.flash_attn_func(**call)
    assert_same_bits(out.detach(), wanted)
    with pytest.raises(RuntimeError, match="no backward pass"):
        out.sum().backward()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda q, k: {"dropout_p": 0.1}, "dropout_p must be 0.0"),
        (lambda q, k: {"q": q[0]}, r"q must have shape \[batch, tokens, heads, head dim\]"),
        (lambda q, k: {"k": k[:2]}, r"k must have shape \[3, "),
        (lambda q, k: {"k": k[..., :59]}, r"k must have shape \[3, 33, 2, 64\]"),
    ],
)
def test_refusals(device, change, message):
    q, k, v = batched(device)
    with pytest.raises(ValueError, match=message):
        compat.flash_attn_func(**{"q": q, "k": k, "v": v} | change(q, k))


def test_flash_attention_3s_argument_order_is_refused(device):
    q, offsets = normal(device, 4, HEADS, DIM), ints([0, 4], device)
    with pytest.raises(TypeError, match="pass FlashAttention-3's by keyword"):
        compat.flash_attn_func(*batched(device), None, True)
    with pytest.raises(TypeError, match="pass FlashAttention-3's by keyword"):
        compat.flash_attn_varlen_func(q, q, q, offsets, offsets, 4, 4, None, None, 0.2)


def test_vllms_argument_order_is_refused_by_name(device):
    q, offsets = normal(device, 4, HEADS, DIM), ints([0, 4], device)
    with pytest.raises(TypeError, match=r"cu_seqlens_q must be a torch\.Tensor; got int"):
        compat.flash_attn_varlen_func(q, q, q, 4, offsets, 4, offsets)
