"""The registered attention function alone, on masks of every kind."""

import pytest
import torch
from torch._subclasses import FakeTensorMode

from kernelcut.integrations import _layer, _masks

LAYER = torch.nn.Module()
Q, K = torch.arange(50)[:, None], torch.arange(50)
CAUSAL = K <= Q
MASKS = {
    "causal": CAUSAL,
    "full": CAUSAL | True,
    "empty": CAUSAL & False,
    "left padding": CAUSAL & (K >= 13),
    "right padding": CAUSAL & (K < 31),
    "hole": CAUSAL & ((K < 10) | (K >= 20)),
    "window": CAUSAL & (K > Q - 7),
    "diagonal": K == Q,
    "window and left padding": CAUSAL & (K > Q - 7) & (K >= 13),
    "window and a hole": CAUSAL & (K > Q - 7) & (K != 20),
    "chunks": CAUSAL & (K // 16 == Q // 16),
    "prefix": CAUSAL | (K < 20),
    "blocks": K // 16 == Q // 16,
    "band": (K - Q).abs() <= 4,
    "anticausal": K >= Q,
    "random": torch.rand(50, 50, generator=torch.Generator().manual_seed(0)) < 0.3,
}


def operands(device, batch=2, queries=50, keys=50):
    shapes = ((batch, 4, queries, 128), (batch, 2, keys, 128), (batch, 2, keys, 128))
    q, k, v = (torch.randn(shape, device=device).bfloat16() for shape in shapes)
    return q.transpose(1, 2).contiguous().transpose(1, 2), k, v  # as a projection lays q out


def assert_attends(result, q, k, v, visible, bias=0):
    """To within one rounding of each weight, and one of the result."""
    k, v = (x.double().repeat_interleave(2, dim=1) for x in (k, v))
    scores = (q.double() @ k.mT / 128**0.5 + bias).masked_fill(~visible.to(q.device), -torch.inf)
    weights = scores.softmax(-1).nan_to_num()
    error = (result[0].transpose(1, 2) - weights @ v).abs()
    assert (error <= 2**-7 * (weights @ v.abs())).all()


@pytest.mark.parametrize("name", MASKS)
@pytest.mark.parametrize("queries", [50, 6, 1])
def test_any_boolean_mask(device, name, queries):
    mask = torch.stack([MASKS[name], CAUSAL])[:, None, -queries:].to(device)
    q, k, v = operands(device, queries=queries)
    assert_attends(_layer.attend(LAYER, q, k, v, mask), q, k, v, mask)


@pytest.mark.parametrize("hidden_by", ["nothing", "causality", "a mask"])
def test_indices_name_the_keys_but_no_hidden_one(device, hidden_by):
    q, k, v = operands(device, queries=6)
    indices = torch.rand(2, 6, 55).argsort()[..., :20] - 2  # some lie outside the keys
    visible = (indices[..., None] == K).any(-2)[:, None]
    mask = torch.rand(2, 1, 6, 50) < 0.7 if hidden_by == "a mask" else None
    if hidden_by != "nothing":
        visible &= torch.arange(44, 50)[:, None] >= K if mask is None else mask
    options = {"indices": indices.to(device), "is_causal": hidden_by != "nothing"}
    result = _layer.attend(LAYER, q, k, v, None if mask is None else mask.to(device), **options)
    assert_attends(result, q, k, v, visible)


@pytest.fixture
def calls(monkeypatch):
    made, kernel = [], _layer.attend_in_place

    def noted(call, **order):
        made.append(call)
        return kernel(call, **order)

    monkeypatch.setattr(_layer, "attend_in_place", noted)
    return made


@pytest.mark.parametrize("name", MASKS)
def test_ranges_take_the_place_of_a_mask_without_holes(device, name, calls, monkeypatch):
    monkeypatch.setattr(_masks, "_ELEMENTS_AT_ONCE", 700)
    pattern = MASKS[name].to(device)
    mask = _masks.make_mask(
        batch_size=2,
        q_length=50,
        kv_length=50,
        mask_function=lambda batch, head, query, key: pattern[query, key],
        allow_is_causal_skip=False,
        device=device,
    )
    q, k, v = operands(device)
    assert_attends(_layer.attend(LAYER, q, k, v, mask), q, k, v, mask)
    assert ("attn_mask" in calls[0]) == ("hole" in name or name == "random")
    first, end = calls[0]["key_ranges"][:50, 0].cpu().T
    assert torch.equal(end - first >= 1, MASKS[name].any(-1))
    assert all(
        row[a] and row[b - 1] for row, a, b in zip(MASKS[name], first, end, strict=True) if b
    )


@pytest.mark.parametrize("shape", [(2, 4, 6, 50), (1, 4, 6, 50), (2, 1, 1, 50), (1, 1, 6, 60)])
@pytest.mark.parametrize("given_as", ["a boolean mask", "an additive mask", "a bias and a mask"])
def test_masks_and_biases_broadcast(device, shape, given_as):
    q, k, v = operands(device, queries=6)
    seen, bias = (
        torch.rand(shape, device=device) < 0.7,
        torch.randn(shape, device=device).bfloat16(),
    )
    mask, options = {
        "a boolean mask": (seen, {}),
        "an additive mask": (bias.where(seen, -torch.inf), {}),
        "a bias and a mask": (seen, {"position_bias": bias}),
    }[given_as]
    added = 0 if given_as == "a boolean mask" else bias[..., :50]
    assert_attends(_layer.attend(LAYER, q, k, v, mask, **options), q, k, v, seen[..., :50], added)


def test_sinks_that_differ_by_token(device):
    q, k, v = operands(device, queries=6)
    sinks = torch.randn(2, 4, 6, 1, device=device) + 4
    out = _layer.attend(LAYER, q, k, v, None, is_causal=False, sinks=sinks)
    # A sink is one more key, whose score is all bias and whose value is zero.
    k, v = (torch.nn.functional.pad(x, (0, 0, 0, 1)) for x in (k, v))
    assert_attends(out, q, k, v, torch.tensor(True), torch.nn.functional.pad(sinks, (50, 0)))


@pytest.mark.parametrize("hidden", [-torch.inf, torch.finfo(torch.bfloat16).min])
def test_additive_mask_that_changes_in_place(device, hidden):
    q, k, v = operands(device)
    with torch.inference_mode():
        mask = torch.empty(1, 1, 50, 50, dtype=torch.bfloat16, device=device)
        for name in ("hole", "prefix"):
            mask.copy_(torch.where(MASKS[name], 0, hidden))
            assert_attends(_layer.attend(LAYER, q, k, v, mask), q, k, v, MASKS[name])


@pytest.mark.parametrize(
    ("options", "visible"),
    [
        ({}, CAUSAL),
        ({"is_causal": False}, MASKS["full"]),
        ({"sliding_window": 7}, MASKS["window"]),
        ({"sliding_window": 5, "is_causal": False}, MASKS["band"]),
        ({"sliding_window": (6, 2), "is_causal": False}, (K >= Q - 6) & (K <= Q + 2)),
    ],
)
def test_without_a_mask(device, options, visible):
    q, k, v = operands(device, queries=20)
    assert_attends(_layer.attend(LAYER, q, k, v, None, **options), q, k, v, visible[-20:])


def test_operands_with_other_strides(device):
    q, k, v = operands(device)
    q, v = q.contiguous(), v.transpose(1, 2).contiguous().transpose(1, 2)
    mask = MASKS["hole"].to(device)[None, None]
    assert_attends(_layer.attend(LAYER, q, k, v, mask), q, k, v, mask)


@pytest.mark.parametrize("queries", [50, 1])
def test_layers_share_one_analysis_and_never_copy_the_cache(device, queries, calls):
    q, k, v = operands(device, queries=queries)
    padding = (torch.tensor([[0], [13]]) <= K).to(device)
    sizes = {"batch_size": 2, "q_length": queries, "kv_length": 50, "q_offset": 50 - queries}
    mask = _masks.make_mask(**sizes, attention_mask=padding, device=device)
    for _ in range(3):
        assert_attends(_layer.attend(LAYER, q, k, v, mask), q, k, v, mask)
    assert len({call["key_ranges"].data_ptr() for call in calls}) == 1
    assert [call["k"].data_ptr() for call in calls] == [k.data_ptr()] * 3


@pytest.mark.parametrize("queries", [50, 1])
def test_no_value_of_a_mask_is_read_on_the_host(queries):
    with FakeTensorMode():
        q, k, v = operands("cpu", queries=queries)
        padding = torch.ones(2, 50, dtype=torch.bool)
        mask = _masks.make_mask(
            batch_size=2, q_length=queries, kv_length=50, attention_mask=padding
        )
        assert _layer.attend(LAYER, q, k, v, mask)[0].shape == (2, queries, 4, 128)


@pytest.mark.parametrize("queries", [50, 1])
def test_a_masked_call_never_syncs(gpu, queries):
    q, k, v = operands(gpu, queries=queries)
    mask = MASKS["hole"][None, None, -queries:].to(gpu)
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = _layer.attend(LAYER, q, k, v, mask)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_attends(result, q, k, v, mask)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dropout": 0.1}, "does not implement dropout"),
        ({"position_bias": torch.zeros(1, 3, 50, 50)}, r"position_bias must .* \[1, 3, 50, 50\]"),
        ({"block_indices": torch.zeros(2, 50, 4)}, "passes block_indices"),
        ({"indices": torch.zeros(2, 4, 50, 4)}, r"indices must .* got \[2, 4, 50, 4\]"),
        ({"indices": torch.zeros(2, 50, 4), "softcap": 5.0}, "passes softcap"),
        ({"output_attentions": True}, "output_attentions"),
        ({"attention_mask": torch.ones(2, 1, 50, 40).bool()}, r"got \[2, 1, 50, 40\]"),
        ({"attention_mask": torch.ones(2, 50).bool()}, r"got \[2, 50\]"),
    ],
)
def test_what_cannot_be_honoured_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        _layer.attend(LAYER, *operands("cpu"), **{"attention_mask": None} | options)


@pytest.mark.parametrize("hidden", [-1e4, -1e9, torch.finfo(torch.float32).min, -torch.inf])
def test_an_additive_mask_hides_keys_that_indices_name(device, hidden):
    q, k, v = operands(device)
    mask = torch.where(CAUSAL, 0, hidden)[None, None].to(device)
    indices = K.expand(2, 50, 50).to(device)
    assert_attends(_layer.attend(LAYER, q, k, v, mask, indices=indices), q, k, v, CAUSAL)


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_a_bias_beside_indices_is_refused(compiled):
    torch.compiler.reset()
    attend = torch.compile(_layer.attend, fullgraph=True, backend="aot_eager", disable=not compiled)
    with pytest.raises((ValueError, RuntimeError), match="attention_mask adds a bias"):
        attend(LAYER, *operands("cpu"), torch.randn(1, 1, 50, 50), indices=K.expand(2, 50, 50))
