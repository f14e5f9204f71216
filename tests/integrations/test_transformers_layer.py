"""The registered attention function alone, on masks of every kind."""

import pytest
import torch

from kernelcut.integrations import _layer, _mask_runs

LAYER = torch.nn.Module()
Q, K = torch.arange(50)[:, None], torch.arange(50)
CAUSAL = K <= Q
# Each with the most runs that it may take.
MASKS = {
    "causal": (CAUSAL, 1),
    "full": (CAUSAL | True, 1),
    "empty": (CAUSAL & False, 1),
    "left padding": (CAUSAL & (K >= 13), 1),
    "right padding": (CAUSAL & (K < 31), 2),
    "hole": (CAUSAL & ((K < 10) | (K >= 20)), 3),
    "window": (CAUSAL & (K > Q - 7), 1),
    "diagonal": (K == Q, 1),
    "window and left padding": (CAUSAL & (K > Q - 7) & (K >= 13), 1),
    "window and a hole": (CAUSAL & (K > Q - 7) & (K != 20), 10),
    "chunks": (CAUSAL & (K // 16 == Q // 16), 4),
    "prefix": (CAUSAL | (K < 20), 2),
    "blocks": (K // 16 == Q // 16, 4),
    "band": ((K - Q).abs() <= 4, 10),
    "anticausal": (K >= Q, 50),
    "random": (torch.rand(50, 50, generator=torch.Generator().manual_seed(0)) < 0.3, 50),
}


def operands(device, batch=2, queries=50, keys=50):
    shapes = ((batch, 4, queries, 128), (batch, 2, keys, 128), (batch, 2, keys, 128))
    return [torch.randn(shape, device=device).bfloat16() for shape in shapes]


def assert_attends(result, q, k, v, visible):
    """To within one rounding of each weight, and one of the result."""
    k, v = (x.double().repeat_interleave(2, dim=1) for x in (k, v))
    scores = (q.double() @ k.mT / 128**0.5).masked_fill(~visible.to(q.device), -torch.inf)
    weights = scores.softmax(-1).nan_to_num()
    error = (result[0].transpose(1, 2) - weights @ v).abs()
    assert (error <= 2**-7 * (weights @ v.abs())).all()


@pytest.mark.parametrize("name", MASKS)
@pytest.mark.parametrize("queries", [50, 6, 1])
def test_any_boolean_mask(device, name, queries):
    mask = torch.stack([MASKS[name][0], CAUSAL])[:, None, -queries:].to(device)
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


@pytest.mark.parametrize("name", MASKS)
def test_usual_masks_take_few_runs(name, monkeypatch):
    monkeypatch.setattr(_mask_runs, "_MASK_ELEMENTS_AT_ONCE", 350)
    mask, most = MASKS[name]
    assert len(_mask_runs.find_runs(mask[None]).batch_rows) <= most


def test_runs_rebuild_every_small_mask():
    masks = (torch.arange(1 << 12)[:, None] >> torch.arange(12) & 1).bool()
    # The window is that of a batch's widest row, so each width gets a batch of its own.
    for shape in ((4, 3), (3, 4)):
        every = masks.view(-1, *shape)
        for widest in range(1, shape[1] + 1):
            batch = every[every.sum(-1).amax(-1) == widest]
            runs = _mask_runs.find_runs(batch)
            rebuilt = torch.zeros(len(batch) * shape[0], shape[1], dtype=torch.int).tolist()
            offsets, keys = runs.cu_seqlens_q.tolist(), runs.keys.tolist()
            for each in runs.passes:
                left, right = each.window or (99, 99)
                for run, count in enumerate(each.key_counts.tolist()):
                    for row in range(offsets[run], offsets[run + 1]):
                        position = row - offsets[run + 1] + count
                        for at in range(max(position - left, 0), min(position + right + 1, count)):
                            rebuilt[row][keys[run][at]] += 1
            assert rebuilt == batch.flatten(0, 1).int().tolist()


@pytest.mark.parametrize("hidden", [-torch.inf, torch.finfo(torch.bfloat16).min])
def test_additive_mask_that_changes_in_place(device, hidden):
    q, k, v = operands(device)
    with torch.inference_mode():
        mask = torch.empty(1, 1, 50, 50, dtype=torch.bfloat16, device=device)
        for name in ("hole", "prefix"):
            mask.copy_(torch.where(MASKS[name][0], 0, hidden))
            assert_attends(_layer.attend(LAYER, q, k, v, mask), q, k, v, MASKS[name][0])


@pytest.mark.parametrize(
    ("options", "visible"),
    [
        ({}, CAUSAL),
        ({"is_causal": False}, MASKS["full"][0]),
        ({"sliding_window": 7}, MASKS["window"][0]),
        ({"sliding_window": 5, "is_causal": False}, MASKS["band"][0]),
    ],
)
def test_without_a_mask(device, options, visible):
    q, k, v = operands(device, queries=20)
    assert_attends(_layer.attend(LAYER, q, k, v, None, **options), q, k, v, visible[-20:])


def test_k_and_v_with_different_strides(device):
    q, k, v = operands(device)
    v = v.transpose(1, 2).contiguous().transpose(1, 2)
    mask = MASKS["hole"][0].to(device)[None, None]
    assert_attends(_layer.attend(LAYER, q, k, v, mask), q, k, v, mask)


def test_layers_share_one_analysis_and_never_copy_the_cache(device, monkeypatch):
    q, k, v = operands(device)
    analysed, caches = [], []
    find_runs, kernel = _layer.find_runs, _layer.flash_attn_varlen_func
    monkeypatch.setattr(_layer, "find_runs", lambda mask: analysed.append(1) or find_runs(mask))
    monkeypatch.setattr(
        _layer, "flash_attn_varlen_func", lambda **call: caches.append(call["k"]) or kernel(**call)
    )
    padding = (torch.tensor([[0], [13]]) <= K).to(device)
    mask = _layer.make_mask(
        batch_size=2, q_length=50, kv_length=50, attention_mask=padding, device=device
    )
    for _ in range(3):
        assert_attends(_layer.attend(LAYER, q, k, v, mask), q, k, v, mask)
    assert len(analysed) == 1
    assert [cache.data_ptr() for cache in caches] == [k.data_ptr()] * 3


def test_a_masked_decode_step_never_syncs(gpu):
    q, k, v = operands(gpu, queries=1)
    mask = MASKS["hole"][0][None, None, -1:].to(gpu)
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
        ({"position_bias": torch.zeros(1, 4, 50, 50)}, "passes position_bias"),
        ({"block_indices": torch.zeros(2, 50, 4)}, "passes block_indices"),
        ({"indices": torch.zeros(2, 4, 50, 4)}, r"indices must .* got \[2, 4, 50, 4\]"),
        ({"indices": torch.zeros(2, 50, 4), "softcap": 5.0}, "passes softcap"),
        ({"output_attentions": True}, "output_attentions"),
        ({"attention_mask": torch.full((1, 1, 50, 50), -0.5)}, "must hold only 0 and -inf"),
        ({"attention_mask": torch.ones(2, 4, 50, 50).bool()}, r"got \[2, 4, 50, 50\]"),
        ({"attention_mask": torch.ones(2, 50).bool()}, r"got \[2, 50\]"),
    ],
)
def test_what_cannot_be_honoured_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        _layer.attend(LAYER, *operands("cpu"), **{"attention_mask": None} | options)
