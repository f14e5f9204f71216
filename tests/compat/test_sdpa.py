import inspect

import pytest
import torch
from compat_helpers import DIM, normal
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

from kernelcut.compat import scaled_dot_product_attention


def assert_as_torch(q, k, v, attn_mask=None, function=scaled_dot_product_attention, **options):
    got = function(q, k, v, attn_mask, **options)
    if attn_mask is not None and attn_mask.is_floating_point():
        attn_mask = attn_mask.double()
    wanted = torch.nn.functional.scaled_dot_product_attention(
        q.double(), k.double(), v.double(), attn_mask, **options
    )
    assert got.dtype == q.dtype
    torch.testing.assert_close(got.double(), wanted, atol=2**-6, rtol=2**-7)


def operands(device, queries=20, keys=33):
    return normal(device, 2, 4, queries, DIM), *normal(device, 2, 2, 4, keys, DIM)


def test_the_signature_is_torchs():
    names = "query key value attn_mask dropout_p is_causal scale enable_gqa"
    assert list(inspect.signature(scaled_dot_product_attention).parameters) == names.split()


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(("queries", "keys"), [(1, 40), (20, 20), (20, 33), (33, 20), (0, 5)])
def test_causal_aligns_top_left(device, queries, keys, is_causal):
    assert_as_torch(*operands(device, queries, keys), is_causal=is_causal, scale=0.2)


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    "shape", [(20, 33), (2, 1, 1, 33), (4, 20, 33), (2, 4, 20, 33), (2, 1, 20, 1)], ids=str
)
def test_masks_broadcast(device, shape, dtype):
    """The last shape hides whole rows, which give 0."""
    seen = torch.rand(shape, device=device) < 0.7
    bias = normal(device, *shape, dtype=torch.float32).masked_fill(~seen, -torch.inf)
    assert_as_torch(*operands(device), seen if dtype == torch.bool else bias.to(dtype))


@pytest.mark.parametrize(
    ("q", "k", "v"),
    [
        ((9, DIM), (12, DIM), (12, DIM)),
        ((3, 9, DIM), (3, 12, DIM), (3, 12, 24)),
        ((2, 3, 2, 9, DIM), (2, 1, 2, 12, DIM), (3, 1, 12, DIM)),
        ((2, 1, 9, 59), (1, 3, 12, 59), (2, 3, 12, 20)),
    ],
    ids=str,
)
def test_operands_broadcast(device, q, k, v):
    mask = torch.rand(9, 12, device=device) < 0.7
    assert_as_torch(normal(device, *q), normal(device, *k), normal(device, *v), mask)


@pytest.mark.parametrize("value_heads", [2, 3])
def test_grouped_heads(device, value_heads):
    q, k, v = (normal(device, 2, heads, 9, DIM) for heads in (6, 2, value_heads))
    assert_as_torch(q, k, v, enable_gqa=True)
    with pytest.raises(ValueError, match="pass enable_gqa=True"):
        scaled_dot_product_attention(q, k, v)


@pytest.mark.parametrize(("bias", "diagonal"), [(causal_upper_left, 0), (causal_lower_right, 13)])
def test_torchs_causal_biases(device, bias, diagonal):
    def with_bias(q, k, v, _):
        return scaled_dot_product_attention(q, k, v, bias(20, 33))

    mask = torch.ones(20, 33, dtype=torch.bool, device=device).tril(diagonal)
    assert_as_torch(*operands(device), mask, with_bias)


def test_compiles_whole(device):
    torch.compiler.reset()
    compiled = torch.compile(scaled_dot_product_attention, fullgraph=True, backend="aot_eager")
    assert_as_torch(*operands(device), torch.rand(2, 1, 20, 33, device=device) < 0.7, compiled)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda k: {"dropout_p": 0.1}, "dropout_p must be 0.0"),
        (lambda k: {"key": k[..., :8]}, r"key must have shape \[2, 4, 33, 64\]"),
        (lambda k: {"value": k[..., :8, :]}, r"value must have shape \[2, 4, 33, "),
        (lambda k: {"attn_mask": k[..., :33]}, r"attn_mask must broadcast to \[2, 4, 20, 33\]"),
    ],
)
def test_refusals(device, change, message):
    q, k, v = operands(device)
    with pytest.raises(ValueError, match=message):
        scaled_dot_product_attention(**{"query": q, "key": k, "value": v} | change(k))
