"""A bad argument raises ValueError or TypeError, with its name and what came."""

import math
import re
import subprocess
import sys

import pytest
import torch
from attention_helpers import assert_right, random_call
from tensors import ints

from kernelcut import flash_attn_varlen_func

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def changed(name, change):
    return lambda call: {name: change(call[name])}


def given(**values):
    return lambda call: values


def ones(name, *shape, dtype=torch.float32):
    return lambda call: {name: torch.ones(shape, dtype=dtype, device=call["q"].device)}


def cast(**dtypes):
    return lambda call: {name: call[name].to(dtype) for name, dtype in dtypes.items()}


def every_other(tensor):
    return tensor.repeat_interleave(2, dim=-1)[..., ::2]


def head_dim(size, names):
    return lambda call: {n: call[n].new_empty(*call[n].shape[:-1], size) for n in names.split()}


# Changes to a paged bf16 call of 4 sequences and 4/2 heads, by what the error must say.
BAD = {
    "q must be a torch.Tensor; got list": given(q=[1.0]),
    "k must be a torch.Tensor; got NoneType": given(k=None),
    "q must have shape [tokens, heads, head dim]; got": changed("q", lambda x: x[None]),
    "q must have one of the dtypes torch.float16": cast(q=torch.float64),
    "k must have one of the dtypes": cast(k=torch.uint8, v=torch.uint8),
    "q must have a stride of 1 in its last dimension": changed("q", every_other),
    "v must have a stride of 1 in its last dimension": changed("v", every_other),
    "q must have at least one head": changed("q", lambda x: x[:, :0]),
    "q must have a head dim that is a positive multiple of 8": head_dim(100, "q k v out"),
    "no kernel takes a head dim above 512": head_dim(520, "q k v out"),
    "k must have the head dim of q, 128": head_dim(64, "k"),
    "k must be a dense tensor": changed("k", lambda x: x.float().to_sparse()),
    "v must have the dtype of k": cast(v=torch.float16),
    "v must have the shape of k": changed("v", lambda x: x[1:]),
    "k and v are fp16": cast(k=torch.float16, v=torch.float16),
    "out is fp16": cast(out=torch.float16),
    "out must have shape [167, 4, 128]": changed("out", lambda x: x[1:]),
    "out must not have rows that share memory": changed("out", lambda x: x[:1].expand_as(x)),
    "out must not share memory with q": lambda call: {"out": call["q"]},
    "cu_seqlens_q must be torch.int32; got torch.int64": cast(cu_seqlens_q=torch.int64),
    "cu_seqlens_q must have shape [batch + 1]": changed("cu_seqlens_q", lambda x: x[:0]),
    "cu_seqlens_q must have a stride of 1": changed("cu_seqlens_q", every_other),
    "cu_seqlens_k and seqused_k must be given; got neither": given(seqused_k=None),
    "must be given; got both": lambda call: {"cu_seqlens_k": call["cu_seqlens_q"]},
    "block_table must come with seqused_k": lambda call: {
        "cu_seqlens_k": call["cu_seqlens_q"],
        "seqused_k": None,
    },
    "seqused_k must have shape [4]": changed("seqused_k", lambda x: x[1:]),
    "seqused_k must be torch.int32": cast(seqused_k=torch.int64),
    "block_table must have shape [4,": changed("block_table", lambda x: x[1:]),
    "block_table must be torch.int32": cast(block_table=torch.int64),
    "block_table must have a stride of 1": changed("block_table", every_other),
    "when block_table is None": given(block_table=None),
    "k must have shape [pages, page size": lambda call: {n: call[n][0] for n in "kv"},
    "k must have a page size of at least 1": lambda call: {n: call[n][:, :0] for n in "kv"},
    "max_seqlen_q must be an integer; got 1.5": given(max_seqlen_q=1.5),
    "max_seqlen_q must be at least 0; got -1": given(max_seqlen_q=-1),
    "max_seqlen_k must be an integer; got None": given(max_seqlen_k=None),
    "softmax_scale must be finite; got nan": given(softmax_scale=math.nan),
    "softmax_scale must be a number; got 'a'": given(softmax_scale="a"),
    "softcap must be finite and positive, or 0 for none; got -1": given(softcap=-1.0),
    "causal must be True or False; got (3, 0)": given(causal=(3, 0)),
    "window_size must be a tuple or list of two integers; got 5": given(window_size=5),
    "window_size must be an integer; got None": given(window_size=(None, 0)),
    "window_size must hold two counts of keys": given(window_size=(-2, 0)),
    "num_splits must be positive, or 0 for automatic; got -1": given(num_splits=-1),
    "num_splits_kv must be None or equal num_splits": given(num_splits=1, num_splits_kv=2),
    "lse_base must be 'e' or '2'; got 2": given(lse_base=2),
    "alibi_slopes must have shape [4] or [4, 4]": ones("alibi_slopes", 2),
    "s_aux must have shape [4] or": ones("s_aux"),
    "s_aux must be torch.float32": ones("s_aux", 4, dtype=torch.float64),
    "fa_version must be 2, 3 or 4; got 5": given(fa_version=5),
    "dropout_p must be 0.0": given(dropout_p=0.1),
    "return_attn_probs must be False": given(return_attn_probs=True),
    **{
        f"{name} must be None": ones(name, 4)
        for name in (
            "host_kv_lens",
            "output_scale",
            "mask_mod",
            "block_sparse_tensors",
            "aux_tensors",
            "aux_tensor_leading_dims",
        )
    },
}

# The same, for a call with e4m3 q, k and v.
BAD_FP8 = {
    "q_descale must be a tensor when q is FP8": given(q_descale=None),
    "k_descale must be a tensor when k is FP8": given(k_descale=None),
    "v_descale must be a tensor when v is FP8": given(v_descale=None),
    "k_descale must be a scalar, or have shape [2] or [4, 2]": ones("k_descale", 0),
    "q_descale must be a scalar, or have shape [2] or [4, 2]": ones("q_descale", 4, 4),
    "v_descale must be torch.float32": ones("v_descale", 4, 2, dtype=torch.int32),
    "k_descale must be a torch.Tensor; got float": given(k_descale=0.5),
    "q is e4m3 with head dim 128, k and v are bf16": cast(k=torch.bfloat16, v=torch.bfloat16),
    "q is e4m3 with head dim 128, k and v are e5m2": cast(k=E5M2, v=E5M2),
    "out is e4m3": cast(out=E4M3),
}


def check_refusal(device, message):
    dtype = "bf16" if message in BAD else "e4m3"
    call = random_call(device, dtypes=(dtype, dtype, "bf16"), layout=16)
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        flash_attn_varlen_func(**call | (BAD | BAD_FP8)[message](call))


@pytest.mark.parametrize("message", BAD | BAD_FP8)
def test_refusals(device, message):
    check_refusal(device, message)


def test_refusals_under_python_o():
    script = "import test_bad_arguments as t\nfor m in t.BAD | t.BAD_FP8: t.check_refusal('cpu', m)"
    prelude = f"import sys; sys.path = {sys.path!r}\n"
    subprocess.run([sys.executable, "-O", "-c", prelude + script], check=True)


def test_wrong_kinds_are_type_errors_and_wrong_values_are_value_errors(device):
    call = random_call(device)
    with pytest.raises(TypeError):
        flash_attn_varlen_func(**call | {"cu_seqlens_k": call["cu_seqlens_k"].long()})
    with pytest.raises(ValueError, match=r"cu_seqlens_k must have shape \[5\].* of shape \[4\]"):
        flash_attn_varlen_func(**call | {"cu_seqlens_k": call["cu_seqlens_k"][1:]})


@pytest.mark.parametrize(
    ("layout", "name", "at", "value", "message"),
    [
        ("packed", "cu_seqlens_q", 0, -1, "cu_seqlens_q[0] = -1"),
        ("packed", "cu_seqlens_q", 2, 100, "cu_seqlens_q[2] = 100"),
        ("packed", "cu_seqlens_q", 4, 168, "cu_seqlens_q[4] = 168"),
        ("packed", "cu_seqlens_k", 2, 299, "cu_seqlens_k[2] = 299"),
        ("packed", "cu_seqlens_k", 4, 870, "cu_seqlens_k[4] = 870"),
        ("padded", "seqused_k", 1, 521, "seqused_k[1] = 521"),
        (16, "seqused_k", 2, -1, "seqused_k[2] = -1"),
        (16, "seqused_k", 1, 561, "seqused_k[1] = 561"),
        (16, "seqused_k", 2, 49, "block_table[2, 3] = 1073741824"),
        (16, "block_table", (1, 32), -1, "block_table[1, 32] = -1"),
        (16, "block_table", (0, 0), 59, "block_table[0, 0] = 59"),
    ],
    ids=str,
)
def test_the_cpu_names_a_bad_length_or_page(layout, name, at, value, message):
    call = random_call("cpu", layout=layout)
    call[name][at] = value
    with pytest.raises(ValueError, match=re.escape(message)):
        flash_attn_varlen_func(**call)
    assert call["out"][:164].isnan().all()


@pytest.mark.parametrize("name", ["q", "k", "seqused_k", "out"])
def test_a_tensor_without_memory(device, name):
    call = random_call(device, layout=16)
    with pytest.raises(ValueError, match=f"^{name} must"):
        flash_attn_varlen_func(**call | {name: call[name].to("meta")})


@pytest.mark.parametrize(
    "name", ["k", "v", "out", "cu_seqlens_q", "seqused_k", "block_table", "s_aux", "alibi_slopes"]
)
def test_a_tensor_left_on_the_cpu(gpu, name):
    call = random_call(gpu, layout=16, sinks=True, alibi=True)
    with pytest.raises(ValueError, match=f"^{name} must be on the device of q .* on cpu$"):
        flash_attn_varlen_func(**call | {name: call[name].cpu()})


def test_numbers_may_be_tensors(device):
    call = random_call(device, scale=0.25)
    as_tensors = {"max_seqlen_q": ints(150, "cpu"), "softmax_scale": torch.tensor(0.25)}
    assert_right(call, flash_attn_varlen_func(**call | as_tensors))
