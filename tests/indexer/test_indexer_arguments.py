"""Bad arguments are named, and bad metadata stays within bounds."""

from dataclasses import replace

import pytest
import torch

import kernelcut
from kernelcut._ops.indexer.calls import Draws, top_k_in_ranges


@pytest.fixture
def plain(device):
    return Draws(32, 128, device, exact=True).contiguous(100, [0, 10], [50, 100])


@pytest.fixture
def paged(device):
    return Draws(32, 128, device, exact=True).paged([100, 5], next_n=2)


def changed(inputs, field, change):
    return replace(inputs, **{field: change(getattr(inputs, field))})


@pytest.mark.parametrize(
    ("field", "change", "error", "words"),
    [
        ("q", lambda q: q.bfloat16(), TypeError, "q must be torch.float8_e4m3fn"),
        ("q", lambda q: q[0], ValueError, "q must have shape"),
        ("q", lambda q: q[:, :1].expand(-1, 65, -1), ValueError, "q must have 1 to 64 heads"),
        ("q", lambda q: q[..., ::2], ValueError, "q must have a stride of 1"),
        ("k", lambda k: k.view(torch.float8_e5m2), TypeError, r"kv\[0\] must be"),
        ("k", lambda k: k[:, :64], ValueError, r"kv\[0\] must have shape \[keys, 128\]"),
        ("scale", lambda scale: None, TypeError, r"kv\[1\] must be a torch.Tensor"),
        ("scale", lambda scale: scale[1:], ValueError, r"kv\[1\] must have shape \[100\]"),
        ("weights", lambda w: w.half(), TypeError, "weights must be torch.float32"),
        ("weights", lambda w: w.T, ValueError, r"weights must have shape \[2, 32\]"),
        ("starts", lambda starts: starts.long(), TypeError, "cu_seq_len_k_start must be"),
        ("starts", lambda starts: None, TypeError, "cu_seq_len_k_start must be"),
        ("ends", lambda ends: ends[:1], ValueError, r"cu_seq_len_k_end must have shape \[2\]"),
    ],
)
def test_a_bad_argument_with_contiguous_keys_is_named(plain, field, change, error, words):
    bad = changed(plain, field, change)
    for call in (bad.logits, lambda: bad.indexer_topk(8)):
        with pytest.raises(error, match=words):
            call()


@pytest.mark.parametrize(
    ("field", "change", "error", "words"),
    [
        ("q", lambda q: q[:, 0], ValueError, r"q must have shape \[batch, next_n"),
        ("kv_cache", lambda c: c.view(torch.int8), TypeError, "kv_cache must be torch.uint8"),
        ("kv_cache", lambda c: c[..., :128], ValueError, r"\[pages, page size, 1, 132\]"),
        ("kv_cache", lambda c: c[:, ::2], ValueError, "contiguous within each page"),
        ("lengths", lambda n: n[:, None], ValueError, r"context_lens .* \[2\] or \[2, 2\]"),
        ("block_table", lambda t: t[:1], ValueError, "block_table must have shape"),
        ("width", lambda _: -1, ValueError, "max_context_len must be at least 0"),
    ],
)
def test_a_bad_argument_with_paged_keys_is_named(paged, field, change, error, words):
    with pytest.raises(error, match=words):
        changed(paged, field, change).logits()


def test_arguments_that_do_not_go_together_are_named(plain, paged):
    q, kv, weights, starts, ends = plain.arguments
    with pytest.raises(TypeError, match="kv must be a pair"):
        kernelcut.fp8_mqa_logits(q, kv[0], weights, starts, ends)
    with pytest.raises(ValueError, match="clean_logits must be False with a max_seqlen_k"):
        kernelcut.fp8_mqa_logits(*plain.arguments, max_seqlen_k=90)
    with pytest.raises(ValueError, match="max_seqlen_k must be at least the 100 keys"):
        kernelcut.indexer_topk(q, kv, weights, max_seqlen_k=90)
    with pytest.raises(ValueError, match="must be None for paged keys"):
        kernelcut.indexer_topk(*plain.arguments, block_table=paged.block_table)
    with pytest.raises(TypeError, match="topk must be an integer"):
        plain.indexer_topk(None)
    with pytest.raises(ValueError, match="num_sms must be at least 1"):
        kernelcut.get_paged_mqa_logits_metadata(paged.lengths, 64, 0)


def test_a_head_dim_that_no_build_has_is_refused_with_its_rule(device):
    with pytest.raises(ValueError, match="rule indexer-head-dim"):
        Draws(32, 96, device).contiguous(4, [0], [4]).logits()


@pytest.mark.parametrize(
    ("position", "change", "error", "words"),
    [
        (0, lambda logits: logits.double(), TypeError, "logits must be torch.float32"),
        (1, lambda _: 0, ValueError, "next_n must be at least 1"),
        (2, lambda lengths: lengths[:1], ValueError, "seq_lens must have shape"),
        (3, lambda indices: indices.long(), TypeError, "indices must be torch.int32"),
        (3, lambda indices: indices[:1].expand(2, 4), ValueError, "rows that do not overlap"),
        (4, lambda _: 3, ValueError, "at least num_rows = 3 rows"),
        (5, lambda _: 10, ValueError, "stride0 must be that of logits"),
        (7, lambda _: 5, ValueError, r"indices must have shape .* \[2, 5\]"),
    ],
)
def test_a_bad_argument_of_top_k_is_named(device, position, change, error, words):
    indices = torch.full((2, 4), 9, dtype=torch.int32, device=device)
    arguments = [torch.randn(2, 9, device=device), 1, indices[:, 0].clone(), indices, 2, 9, 1, 4]
    arguments[position] = change(arguments[position])
    with pytest.raises(error, match=words):
        kernelcut.top_k_per_row_decode(*arguments)


def test_bad_metadata_is_named_on_the_cpu_and_when_checks_are_on(plain, paged, monkeypatch):
    monkeypatch.setenv("KERNELCUT_CHECK", "1")
    for bad, words in [
        (changed(plain, "starts", lambda starts: starts - 1), r"\[-1, 50\) for row 0"),
        (changed(plain, "starts", lambda starts: starts + 51), r"\[51, 50\) for row 0"),
        (changed(plain, "ends", lambda ends: ends + 1), r"\[10, 101\) for row 1"),
        (changed(paged, "width", lambda _: 99), "the 99 keys .* got 100 for sequence 0"),
        (changed(paged, "block_table", lambda table: table[:, :1]), "the 64 keys"),
        (changed(paged, "block_table", lambda table: table + 4), "block_table must hold pages"),
    ]:
        with pytest.raises(ValueError, match=words):
            bad.logits()
    with pytest.raises(ValueError, match="max_seqlen_k must be at least the 90 keys of row 1"):
        kernelcut.fp8_mqa_logits(*plain.arguments, False, 89)
    with pytest.raises(ValueError, match="cu_seqlen_ks and cu_seqlen_ke must give ranges"):
        top_k_in_ranges(plain.logits(), plain.starts, plain.ends + 1, 4)


def test_a_gpu_clamps_bad_metadata(gpu, plain, paged, monkeypatch):
    monkeypatch.delenv("KERNELCUT_CHECK", raising=False)
    least, most = -(2**31), 2**31 - 1
    new = plain.starts.new_tensor
    wild = replace(plain, starts=new([least, most]), ends=new([most, least]))
    tame = replace(plain, starts=new([0, 0]), ends=new([100, 0]))
    assert tame.wrong_with_logits(wild.logits()) == []
    assert tame.wrong_with_indices(wild.indexer_topk(8)) == []
    assert tame.wrong_with_indices(wild.top_k_of(tame.logits(), 8)) == []

    wild = replace(paged, lengths=new([most, least]), block_table=new([[least, most], [-1, -1]]))
    assert (wild.logits()[2:] == -torch.inf).all()
    indices = wild.indexer_topk(8)
    assert ((indices[:2] >= 0) & (indices[:2] < 128)).all() and (indices[2:] == -1).all()


def test_a_gpu_names_what_it_cannot_copy_in_whole_chunks(gpu):
    draws = Draws(32, 128, gpu)
    with pytest.raises(ValueError, match=r"kv_cache must .* multiples of 4 bytes"):
        draws.paged([100], padding=2).logits()
