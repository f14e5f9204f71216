"""Dense layers in the forms that no small model on a CPU reaches."""

from concurrent.futures import ThreadPoolExecutor
from copy import copy
from threading import Barrier, local

import pytest
import torch
from layers import (
    FP8,
    HEADS,
    KEYS,
    PAGE,
    PAGES,
    QUERIES,
    TOKENS,
    assert_attends,
    config_of,
    held_by,
    ints,
    normal,
    rounded,
    scales,
    slots,
    step,
)
from python_only_platform import CALLS
from vllm.v1.kv_cache_interface import AttentionSpec, get_kv_quant_mode

from kernelcut.integrations.vllm import _dense, _ranks
from kernelcut.integrations.vllm._dense import (
    KernelcutBackend,
    KernelcutImpl,
    KernelcutNvfp4Backend,
)

KV_HEADS, DIM, SCALE = 2, 64, 0.15

pytestmark = pytest.mark.usefixtures("model_being_built")


class Dense:
    """A layer whose cache holds the step's keys."""

    def __init__(self, layer=None, kv_heads=KV_HEADS, dims=(DIM, DIM), by_head=False, **options):
        self.head_size_v = dims[1]  # as vLLM's layer has it
        self.impl = KernelcutImpl(HEADS, dims[0], SCALE, kv_heads, **options)
        self.layer, self.q = layer or scales(), normal(TOKENS, HEADS, dims[0])
        self.keys, self.values = ([normal(n, kv_heads, dim) for n in KEYS] for dim in dims)
        name = options.get("kv_cache_dtype", "auto")
        dtype = torch.bfloat16 if name == "auto" else torch.uint8
        shape = {"num_kv_heads": kv_heads, "head_size": dims[0], "head_size_v": dims[1]}
        spec = AttentionSpec(PAGE, **shape, dtype=dtype, kv_quant_mode=get_kv_quant_mode(name))
        self.spec = KernelcutBackend.customize_spec(spec)
        pages = torch.zeros(PAGES, self.spec.page_size_bytes, dtype=torch.uint8).view(dtype)
        self.cache = pages.view(PAGES, PAGE, self.spec.num_heads, -1).transpose(1, 2)
        if by_head:
            self.cache = pages.view(self.cache.shape)
        self.write(self.cache)

    def write(self, cache, held=None):
        held = held or [slice(None)] * len(KEYS)
        for index, (k, v, own) in enumerate(zip(self.keys, self.values, held, strict=True)):
            self.impl.do_kv_cache_update(
                self.layer, k[own], v[own], cache, slots(index, len(k[own]))
            )

    def builder(self, **ranks):
        config = config_of(self, **ranks)
        return KernelcutBackend.get_builder_cls()(self.spec, ["layer"], config, "cpu")

    def forward(self, **changes):
        batch = self.builder().build(0, step(**changes))
        out = torch.empty(*self.q.shape[:2], self.head_size_v)
        return self.impl.forward(self.layer, self.q, None, None, self.cache, batch, out)

    def assert_right(self, out, **meaning):
        assert_attends(out, self.q, self.keys, self.values, SCALE, **meaning)


def test_sinks_that_load_later_and_alibi():
    sinks, slopes = torch.zeros(HEADS), [0.5, 0.25, 0.1, 0.0]
    dense = Dense(sinks=sinks, alibi_slopes=slopes)
    sinks.copy_(3 + normal(HEADS))
    dense.assert_right(dense.forward(), slopes=slopes, sinks=sinks.double())


@pytest.mark.parametrize("on_hopper", [False, True])
def test_an_fp8_cache_with_a_scale_for_each_head(monkeypatch, on_hopper):
    monkeypatch.setattr(_dense, "has_fp8_tensor_cores", lambda: on_hopper)
    k_scale, v_scale = [2**-6, 2**-2], [2.0, 2**-5]
    dense = Dense(scales(k_scale, v_scale, q=0.125), kv_cache_dtype="fp8")
    assert dense.impl.supports_quant_query_input == on_hopper
    q = dense.q
    if on_hopper:
        q, dense.q = rounded(q, 0.125), (q * 8).to(FP8)
    keys = [rounded(each, k_scale) for each in dense.keys]
    values = [rounded(each, v_scale) for each in dense.values]
    assert_attends(dense.forward(), q, keys, values, SCALE)


@pytest.mark.parametrize(
    ("cache_dtype", "largest"),
    [("int8_per_token_head", 127), ("fp8_per_token_head", 7), ("nvfp4", 3)],
)
@pytest.mark.parametrize("dims", [(128, 128), (128, 96), (100, 100)])
def test_caches_that_work_out_their_own_scales(cache_dtype, largest, dims):
    """Each row is small integers times a power of two, which these caches hold exactly."""
    dense = Dense(scales(k=0.5, v=2.0), dims=dims, kv_cache_dtype=cache_dtype)
    for rows in (*dense.keys, *dense.values):
        rows.random_(-largest, largest + 1)[..., ::16] = largest
        rows *= 2.0 ** -torch.randint(3, (len(rows), KV_HEADS, 1)) / (largest + 1)
    dense.write(dense.cache)
    dense.assert_right(dense.forward())


@pytest.mark.parametrize("by_head", [False, True])
def test_nvfp4_pages_move_to_ranks_that_hold_fewer_heads(by_head):
    """As a connector moves them between tensor-parallel sizes."""
    options = {"dims": (128, 128), "kv_cache_dtype": "nvfp4", "by_head": by_head}
    whole = Dense(kv_heads=4, **options)
    for rank in range(2):
        half = Dense(kv_heads=2, **options)
        parts = half.spec.slice_for_tp_transfer(half.cache)
        for name, part in whole.spec.slice_for_tp_transfer(whole.cache).items():
            parts[name].copy_(part.chunk(2, 1)[rank])
        half.q = whole.q.chunk(2, 1)[rank]
        wanted = whole.forward().chunk(2, 1)[rank]
        torch.testing.assert_close(half.forward()[:-2], wanted[:-2])


def test_nvfp4_refuses_a_layout_that_breaks_up_a_page():
    assert all(each.is_block_compact for each in KernelcutNvfp4Backend.supported_kv_cache_layouts())
    dense = Dense(dims=(128, 128), kv_cache_dtype="nvfp4")
    with pytest.raises(ValueError, match="VLLM_KV_CACHE_LAYOUT"):
        dense.write(dense.cache.transpose(0, 1).contiguous().transpose(0, 1))


@pytest.mark.parametrize("dims", [(192, 128), (64, 128), (20, 20)])
def test_heads_of_other_sizes(dims):
    dense = Dense(dims=dims)
    dense.assert_right(dense.forward())


def test_an_encoder_whose_heads_need_padding():
    impl = KernelcutImpl(HEADS, 26, SCALE, attn_type="encoder_only")
    q, k, v = (normal(TOKENS, HEADS, 26) for _ in "qkv")
    batch = Dense().builder().build(0, step())
    out = impl.forward(scales(), q, k, v, torch.empty(0), batch, torch.empty_like(q))
    keys, values = (each[:-2].split(QUERIES) for each in (k, v))
    assert_attends(out, q, keys, values, SCALE, sees=lambda sequence, p, j: j >= 0 * p)


def test_a_graph_replays_with_the_longest_lengths_that_it_was_captured_with():
    dense = Dense()
    dense.assert_right(dense.forward(max_query_len=1, max_seq_len=1))


def test_batch_invariance(monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    dense = Dense()
    together = dense.forward()
    assert CALLS[-1]["num_splits"] == 1
    alone = dense.forward(query_start_loc=ints([0, 1]), num_actual_tokens=1, max_query_len=1)
    assert torch.equal(alone[0], together[0])


def test_causality_by_request_inside_a_window():
    dense = Dense(sliding_window=9)
    dense.assert_right(
        dense.forward(causal=ints([1, 1, 0, 1])),
        sees=lambda sequence, p, j: ((p - j).abs() < 9) & ((j <= p) | (sequence == 2)),
    )


@pytest.mark.parametrize(("window", "cuts"), [(None, False), (6, False), (6, True)])
@pytest.mark.parametrize("applies", [False, True])
def test_image_spans(window, cuts, applies):
    spans = {1: [(2, 9)], 2: [(15, 33), (40, 44)]}
    dense = Dense(
        scales(mm_prefix_clamp_sliding_window=cuts, use_mm_prefix=applies), sliding_window=window
    )

    def sees(sequence, p, j):
        near = p - j < (window or 99)
        seen = (j <= p) & near
        for first, last in spans.get(sequence, ()) if applies else ():
            seen |= (first <= p) & (p <= last) & (first <= j) & (j <= last) & (near | (not cuts))
        return seen

    dense.assert_right(dense.forward(mm_req_doc_ranges=spans), sees=sees)


class Ranks:
    """vLLM's group of two ranks, each of which is a thread."""

    world_size = 2

    def __init__(self):
        self.own, self.barrier, self.offered = local(), Barrier(2, timeout=120), [None, None]

    @property
    def rank_in_group(self):
        return self.own.rank

    def exchange(self, tensor):
        self.offered[self.own.rank] = tensor
        self.barrier.wait()
        tensors = list(self.offered)
        self.barrier.wait()
        return tensors

    def all_gather(self, tensor, dim):
        return torch.cat(self.exchange(tensor), dim)

    def reduce_scatter(self, tensor, dim):
        return sum(self.exchange(tensor)).chunk(2, dim)[self.own.rank]


@pytest.mark.parametrize("mask", ["causal", "by request", "images"])
@pytest.mark.parametrize("interleave", [1, 4])
def test_decode_context_parallelism_with_a_window_and_sinks(monkeypatch, interleave, mask):
    sinks = 2 + normal(HEADS)
    dense, ranks = Dense(kv_heads=1, sliding_window=20, sinks=sinks), Ranks()
    for module in (_dense, _ranks):
        monkeypatch.setattr(module, "get_dcp_group", lambda: ranks)
    changes = {
        "by request": {"causal": ints([1, 1, 0, 1])},
        "images": {"mm_req_doc_ranges": {2: [(25, 33)]}},
    }.get(mask, {})

    def run(rank):
        ranks.own.rank, cache = rank, torch.zeros_like(dense.cache)
        held = [held_by(rank, n, interleave) for n in KEYS]
        dense.write(cache, held)
        shared_out = step(dcp_local_seq_lens=ints([*map(len, held), 0]), **changes)
        batch = dense.builder(ranks=2, interleave=interleave).build(0, shared_out)
        q, impl = dense.q.chunk(2, 1)[rank], copy(dense.impl)
        impl.sinks = sinks.chunk(2)[rank]
        return impl.forward(dense.layer, q, None, None, cache, batch, torch.empty_like(q))

    def sees(sequence, p, j):
        in_image = (p >= 25) & (p <= 33) & (j >= 25) & (j <= 33)
        ahead = (
            {"by request": True, "images": in_image}.get(mask, False) if sequence == 2 else False
        )
        return ((j <= p) | ahead) & ((p - j).abs() < 20)

    with ThreadPoolExecutor(2) as pool:
        dense.assert_right(
            torch.cat(list(pool.map(run, range(2))), 1), sees=sees, sinks=sinks.double()
        )
