"""Each option of the call, in prefill and decode, against the reference or an exact identity."""

import inspect
import math

import pytest
import torch
from attention_helpers import (
    COMBINATIONS,
    assert_right,
    assert_rows_are,
    packed_call,
    random_call,
    rows,
    run,
)
from tensors import assert_identical, ints

import kernelcut
from kernelcut import _C, flash_attn_varlen_func


@pytest.mark.parametrize("dtypes", COMBINATIONS, ids="-".join)
def test_dtype_combinations(device, dtypes):
    call = random_call(device, dtypes=dtypes, layout=16, causal=True)
    assert_right(call)
    out, lse = flash_attn_varlen_func(**call | {"out": None})
    assert out.dtype == (torch.bfloat16 if call["q"].element_size() == 1 else call["q"].dtype)
    assert out.is_contiguous() and out.shape == call["q"].shape
    assert lse.dtype == torch.float32 and lse.shape == (out.shape[1], out.shape[0])
    assert_right(call | {"out": None}, (out, lse))


@pytest.mark.parametrize("head_dim", [*range(8, 257, 8), (192, 128), (128, 64), (64, 128)], ids=str)
def test_head_dims(device, head_dim):
    lengths = [(70, 140), (2, 200)]
    assert_right(random_call(device, lengths, head_dim=head_dim, heads=(2, 1), causal=True))


@pytest.mark.parametrize("page", [1, 2, 7, 8, 16, 24, 32, 48, 64, 100, 128, 256, 1024])
def test_page_sizes(device, page):
    assert_right(random_call(device, layout=page, causal=True))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    "window",
    [(-1, -1), (0, 0), (0, -1), (-1, 0), (-1, 5), (127, 0), (128, 128), (2**31, 2**70)],
    ids=str,
)
def test_windows(device, window, causal):
    lengths = [(150, 300), (200, 60), (1, 517), (8, 5)]
    assert_right(random_call(device, lengths, heads=(2, 1), window=window, causal=causal))


@pytest.mark.parametrize("scale", [-0.3, 0.0, 1.0])
@pytest.mark.parametrize("softcap", [0.0, 30.0])
def test_scales(device, scale, softcap):
    assert_right(random_call(device, scale=scale, softcap=softcap, causal=True))


@pytest.mark.parametrize("name", ["q_descale", "k_descale", "v_descale"])
@pytest.mark.parametrize("value", [-0.25, 0.0])
def test_descales_that_are_not_positive(device, name, value):
    call = random_call(device, dtypes=("e4m3", "e4m3", "bf16"), causal=True)
    assert_right(call | {name: torch.tensor(value, device=device)})


@pytest.mark.parametrize(
    "form",
    [
        pytest.param(lambda x: x[0, 0], id="0-d"),
        pytest.param(lambda x: x[0, :1], id="one element"),
        pytest.param(lambda x: x[0, 0].expand_as(x), id="expanded scalar"),
        pytest.param(lambda x: x[0], id="by head"),
        pytest.param(lambda x: x[0].expand_as(x), id="expanded by head"),
        pytest.param(lambda x: x[:, :1], id="by sequence"),
        pytest.param(lambda x: x.T.contiguous().T, id="transposed"),
        pytest.param(lambda x: x[0, 0].half(), id="fp16 scalar"),
        pytest.param(lambda x: x.bfloat16(), id="bf16"),
    ],
)
@pytest.mark.parametrize("q", ["bf16", "e4m3"])
def test_descale_forms(device, q, form):
    call = random_call(device, dtypes=(q, "e4m3", "bf16"), layout=16)
    assert_right(call | {name: form(x) for name, x in call.items() if name.endswith("_descale")})


def test_descales_leave_unquantised_operands_alone(device):
    call = random_call(device)
    twos = torch.full((4, 2), 2.0, device=device)
    assert_identical(run(call | {f"{x}_descale": twos for x in "qkv"}), run(call))
    call = random_call(device, dtypes=("bf16", "e4m3", "bf16"))
    assert_identical(run(call | {"q_descale": twos}), run(call))


@pytest.mark.parametrize("causal", [False, True])
def test_alibi_by_head_and_by_sequence(device, causal):
    call = random_call(device, alibi=True, causal=causal)
    assert_right(call)
    assert_right(call | {"alibi_slopes": call["alibi_slopes"][1]})


@pytest.mark.parametrize("queries", [1, 20])
def test_alibi_value(device, queries):
    q, k, v = (rows(x, device) for x in ([0] * queries, [0, 0], [1, 0]))
    slope = torch.tensor([math.log(3)], device=device)
    out, lse = run(packed_call(q, k, v, alibi_slopes=slope))
    assert abs(out[-1].float() - 0.25).max() <= 2**-9  # the weight 1/3 is rounded too
    assert_rows_are(lse[-1:], [math.log(4 / 3)])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sinks_of_any_size(device, dtype):
    call = random_call(device, [(150, 100), (1, 900), (4, 2)], causal=True, softcap=2.0)
    sinks = torch.tensor([-math.inf, -50, 3, 100], dtype=dtype, device=device)
    assert_right(call | {"s_aux": sinks})


@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("operand", ["k", "v"])
@pytest.mark.parametrize(
    ("queries", "keys", "bad_key", "window"),
    [
        (200, 200, 5, (-1, 0)),
        (200, 330, 270, (-1, 0)),
        (200, 330, 150, (40, 10)),
        (8, 300, 296, (-1, 0)),
        (6, 1300, 1095, (200, 0)),
    ],
    ids=str,
)
def test_a_bad_key_reaches_only_rows_that_see_it(
    device, queries, keys, bad_key, window, operand, poison
):
    call = random_call(device, [(queries, keys), (3, 50)], window=window)
    call[operand][bad_key, 0] = poison
    out, lse = flash_attn_varlen_func(**call)

    behind = torch.arange(queries) + keys - queries - bad_key
    sees = (behind >= -window[1]) & (behind <= (keys if window[0] < 0 else window[0]))
    assert sees.any() and not sees.all()
    spoilt = torch.zeros(queries + 3, 4, dtype=torch.bool)
    spoilt[:queries, :2] = sees[:, None]
    assert torch.equal(~out[: queries + 3].isfinite().all(-1).cpu(), spoilt)
    assert_right(call, (out, lse))


@pytest.mark.parametrize("row", [0, 149, 150, 152])
def test_a_bad_query_spoils_only_its_row(device, row):
    call = random_call(device, causal=True)
    call["q"][row, 1] = math.nan
    out, _ = run(call)
    assert (~out.isfinite().all(-1)).nonzero().tolist() == [[row, 1]]


def test_out_is_written_in_place_and_returned(device):
    call = random_call(device, gaps=True)
    assert flash_attn_varlen_func(**call | {"return_softmax_lse": False}) is call["out"]
    assert_right(call, (call["out"], None))


def test_rows_before_the_first_sequence_are_left_alone(device):
    call = random_call(device)
    call["cu_seqlens_q"][0] = 20
    call["cu_seqlens_k"][0] = 33
    assert_right(call)
    assert call["out"][:20].isnan().all()


@pytest.mark.parametrize("offsets", [[0], [0, 0, 0]], ids=str)
def test_no_queries(device, offsets):
    q, cu = rows([], device), ints(offsets, device)
    out, lse = flash_attn_varlen_func(q, q, q, 0, cu, 0, cu, return_softmax_lse=True)
    assert (out.shape, lse.shape) == ((0, 1, 128), (1, 0))
    assert _C.last_kernels() == []


@pytest.mark.parametrize("queries", [1, 20])
@pytest.mark.parametrize("emptied", ["table", "cache"])
def test_empty_table_or_cache(device, queries, emptied):
    call = random_call(device, [(queries, 0)] * 5, layout=16)
    if emptied == "table":
        call["block_table"] = call["block_table"][:, :0]
    else:
        call["k"], call["v"] = call["k"][:0], call["v"][:0]
    out, lse = run(call)
    assert_rows_are(out, [0])
    assert_rows_are(lse, [-math.inf])


@pytest.mark.parametrize("bounds", [(1, 1), (10**6, 10**9)], ids=["too small", "far too large"])
def test_results_do_not_depend_on_the_length_bounds(device, bounds):
    call = random_call(device, causal=True, layout=16)
    assert_right(call | dict(zip(("max_seqlen_q", "max_seqlen_k"), bounds, strict=True)))


def test_positional_order_is_that_of_vllm():
    parameters = inspect.signature(flash_attn_varlen_func).parameters.values()
    assert " ".join(p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD) == (
        "q k v max_seqlen_q cu_seqlens_q max_seqlen_k cu_seqlens_k seqused_k q_v dropout_p "
        "softmax_scale causal window_size softcap alibi_slopes deterministic return_attn_probs "
        "block_table return_softmax_lse out scheduler_metadata q_descale k_descale v_descale "
        "num_splits"
    )


def test_hints_change_nothing(device):
    call = random_call(device, layout=16, num_splits=1)
    metadata = kernelcut.get_scheduler_metadata(
        batch_size=4,
        max_seqlen_q=150,
        max_seqlen_k=517,
        num_heads_q=4,
        num_heads_kv=2,
        headdim=128,
        cache_seqlens=call["seqused_k"],
        qkv_dtype=torch.bfloat16,
        page_size=16,
        causal=False,
    )
    assert (metadata.dtype, metadata.device) == (torch.int32, torch.device(device))
    hints = {"scheduler_metadata": metadata, "deterministic": True, "is_mix_batch": False}
    assert_identical(run(call | hints | {"fa_version": 3}), run(call))
    assert_identical(run(call | {"num_splits": 0, "num_splits_kv": 1}), run(call))


def test_fa_versions():
    assert [v for v in range(6) if kernelcut.is_fa_version_supported(v)] == [2, 3, 4]
    assert kernelcut.fa_version_unsupported_reason(3) is None
    assert kernelcut.fa_version_unsupported_reason(5) == "fa_version must be 2, 3 or 4; got 5"


def test_version_4_takes_a_missing_descale_for_1(device):
    call = random_call(device, dtypes=("bf16", "e4m3", "bf16"))
    ones = call | {"k_descale": torch.ones(1, device=device)}
    assert_identical(run(call | {"k_descale": None, "fa_version": 4}), run(ones))
    with pytest.raises(ValueError, match="k_descale must be a tensor"):
        run(call | {"k_descale": None, "fa_version": 3})
