"""What no small model on a CPU reaches: scales, masks, sparse layers and context parallelism."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier, local
from types import SimpleNamespace

import pytest
import torch
from layers import (
    KEYS,
    PAGE,
    QUERIES,
    WIDTH,
    assert_attends,
    builder,
    ints,
    normal,
    scales,
    slots,
    step,
)
from python_only_platform import CALLS, count_calls
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.platforms import current_platform
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend
from vllm.v1.attention.selector import AttentionSelectorConfig
from vllm.v1.kv_cache_interface import AttentionSpec, get_kv_quant_mode

from kernelcut import KernelNotBuiltError
from kernelcut.integrations.vllm import _dense, register
from kernelcut.integrations.vllm._dense import KernelcutBackend, KernelcutImpl
from kernelcut.integrations.vllm._latent import KernelcutLatentImpl
from kernelcut.integrations.vllm._sparse import KernelcutSparseBackend, KernelcutSparseImpl

HEADS, KV_HEADS, DIM, SCALE = 4, 2, 64, 0.15
PAGES, TOKENS, FP8 = len(KEYS) * WIDTH, sum(QUERIES) + 2, torch.float8_e4m3fn


@pytest.fixture(autouse=True)
def model_being_built(monkeypatch):
    # A layer needs no runner. From vLLM 0.35 on, the CPU's runner needs Triton.
    monkeypatch.setattr(current_platform, "check_and_update_config", lambda config: None)
    torch.manual_seed(0)
    register()
    count_calls()
    torch.set_default_dtype(torch.bfloat16)
    with set_current_vllm_config(VllmConfig()):
        yield
    torch.set_default_dtype(torch.float32)


class Dense:
    """A layer whose cache holds the step's keys."""

    def __init__(self, layer=None, kv_heads=KV_HEADS, dim=DIM, **options):
        self.impl = KernelcutImpl(HEADS, dim, SCALE, kv_heads, **options)
        self.layer, self.q = layer or scales(), normal(TOKENS, HEADS, dim)
        self.keys, self.values = ([normal(n, kv_heads, dim) for n in KEYS] for _ in "kv")
        name = options.get("kv_cache_dtype", "auto")
        dtype = torch.bfloat16 if name == "auto" else torch.uint8
        shape = {"block_size": PAGE, "num_kv_heads": kv_heads, "head_size": dim}
        spec = AttentionSpec(**shape, dtype=dtype, kv_quant_mode=get_kv_quant_mode(name))
        page_bytes = KernelcutBackend.customize_spec(spec).page_size_bytes
        pages = torch.zeros(PAGES, page_bytes, dtype=torch.uint8).view(dtype)
        self.cache = pages.view(PAGES, PAGE, kv_heads, -1).transpose(1, 2)
        self.write(self.cache)

    def write(self, cache, share=slice(None)):
        for index, (k, v) in enumerate(zip(self.keys, self.values, strict=True)):
            where = slots(index, len(k[share]))
            self.impl.do_kv_cache_update(self.layer, k[share], v[share], cache, where)

    def forward(self, batch=None, **changes):
        batch = batch or builder(KernelcutBackend).build(0, step(**changes))
        out = torch.empty(self.q.shape)
        return self.impl.forward(self.layer, self.q, None, None, self.cache, batch, out)

    def assert_right(self, out, **meaning):
        assert_attends(out, self.q, self.keys, self.values, SCALE, **meaning)


def rounded(tensor, scale):
    scale = torch.as_tensor(scale, dtype=torch.float32)[..., None]
    return (tensor.float() / scale).to(FP8).float() * scale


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
def test_caches_that_work_out_their_own_scales(cache_dtype, largest):
    """Each row is small integers times a power of two, which these caches hold exactly."""
    dense = Dense(scales(k=0.5, v=2.0), dim=128, kv_cache_dtype=cache_dtype)
    for rows in (*dense.keys, *dense.values):
        rows.random_(-largest, largest + 1)[..., ::16] = largest
        rows *= 2.0 ** -torch.randint(3, (len(rows), KV_HEADS, 1)) / (largest + 1)
    dense.write(dense.cache)
    dense.assert_right(dense.forward())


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
def test_image_spans(window, cuts):
    spans = {1: [(2, 9)], 2: [(15, 33), (40, 44)]}
    dense = Dense(scales(mm_prefix_clamp_sliding_window=cuts), sliding_window=window)

    def sees(sequence, p, j):
        near = p - j < (window or 99)
        seen = (j <= p) & near
        for first, last in spans.get(sequence, ()):
            seen |= (first <= p) & (p <= last) & (first <= j) & (j <= last) & (near | (not cuts))
        return seen

    dense.assert_right(dense.forward(mm_req_doc_ranges=spans), sees=sees)


def test_a_prompt_beside_a_window_reaches_a_captured_step():
    dense, prefixes, steps = Dense(), [20, 5, 25, 0], builder(KernelcutBackend, rswa_window=7)
    captured = steps.build(0, step())
    steps.build(0, step(rswa_prefix_lens=ints(prefixes)))
    dense.assert_right(
        dense.forward(captured),
        sees=lambda sequence, p, j: (j <= p) & ((j < prefixes[sequence]) | (p - j < 7)),
    )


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


def local_lengths(rank):
    return ints([len(range(rank, n, 2)) for n in (*KEYS, 0)])


def test_decode_context_parallelism(monkeypatch):
    dense, ranks = Dense(kv_heads=1, sliding_window=20), Ranks()
    monkeypatch.setattr(_dense, "get_dcp_group", lambda: ranks)

    def run(rank):
        ranks.own.rank, cache = rank, torch.zeros_like(dense.cache)
        dense.write(cache, slice(rank, None, 2))
        shared_out = step(dcp_local_seq_lens=local_lengths(rank))
        batch = builder(KernelcutBackend, ranks=2).build(0, shared_out)
        q = dense.q.chunk(2, 1)[rank]
        return dense.impl.forward(dense.layer, q, None, None, cache, batch, torch.empty_like(q))

    with ThreadPoolExecutor(2) as pool:
        out = torch.cat(list(pool.map(run, range(2))), 1)
    dense.assert_right(out, sees=lambda sequence, p, j: (j <= p) & (p - j < 20))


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


def exact_in_fp8(tokens):
    """Under a scale of 2^-7, which is also what each group's largest value asks for."""
    rows = rounded(normal(tokens, 1, 576).clamp(-3.5, 3.5), 2**-7).bfloat16()
    rows[..., ::128] = 3.5
    return rows


@pytest.mark.parametrize("cache_dtype", ["auto", "fp8", "fp8_ds_mla"])
def test_a_sparse_layer(cache_dtype):
    indices = torch.full((64, 12), -1, dtype=torch.int32)
    indexer = SimpleNamespace(topk_indices_buffer=indices)
    impl = KernelcutSparseImpl(**latent_layer(kv_cache_dtype=cache_dtype, indexer=indexer))
    rows, q, layer = [exact_in_fp8(n) for n in KEYS], normal(TOKENS, HEADS, 576), scales(2**-7)
    positions = [p for n, count in zip(KEYS, QUERIES, strict=True) for p in range(n - count, n)]
    steps_back = 2 * torch.arange(10)
    indices[: len(positions), :10] = ints(positions)[:, None] - steps_back
    batch = builder(KernelcutSparseBackend).build(0, step())
    assert (batch.num_decode_tokens, batch.num_prefills, batch.prefill) == (TOKENS, 0, None)

    out, _ = impl.forward_mqa(q.split([512, 64], -1), latent_cache(impl, rows, layer), batch, layer)
    latents = [each[..., :512] for each in rows]
    assert_attends(out, q, rows, latents, 0.05, lambda _, p, j: torch.isin(p - j, steps_back))


def test_a_sparse_layer_with_no_rope():
    indices = torch.full((64, 4), -1, dtype=torch.int32)
    indices[:, 1:3] = ints([7, 2])
    dims = {"qk_rope_head_dim": 0, "head_size": 512}
    impl = KernelcutSparseImpl(**latent_layer(**dims, topk_indices_buffer=indices))
    rows, q, layer = [normal(n, 1, 512) for n in KEYS], normal(TOKENS, HEADS, 512), scales()
    batch = builder(KernelcutSparseBackend).build(0, step())
    out, _ = impl.forward_mqa(q, latent_cache(impl, rows, layer), batch, layer)
    assert_attends(out, q, rows, rows, 0.05, lambda _, p, j: (j == 7) | (j == 2))


def test_an_fp8_latent_cache_shared_out_among_ranks():
    impl = KernelcutLatentImpl(**latent_layer(kv_cache_dtype="fp8"))
    rows, q, layer = [exact_in_fp8(n) for n in KEYS], normal(TOKENS, HEADS, 576), scales(2**-7)
    whole, parts = step(), []
    for rank in range(2):
        impl.dcp_world_size, impl.dcp_rank, impl.need_to_return_lse_for_decode = 2, rank, True
        decodes = SimpleNamespace(
            **{name: getattr(whole, name) for name in ("query_start_loc", "max_query_len")},
            block_table=whole.block_table_tensor,
            max_seq_len=whole.max_seq_len,
            seq_lens=local_lengths(rank),
            dcp_tot_seq_lens=whole.seq_lens,
        )
        cache = latent_cache(impl, [each[rank::2] for each in rows], layer)
        parts.append(
            impl.forward_mqa(q, cache, SimpleNamespace(decode=decodes, causal=True), layer)
        )
    outs, lses = map(torch.stack, zip(*parts, strict=True))
    out = (outs * lses.softmax(0)[..., None]).sum(0)
    assert_attends(out, q, rows, [each[..., :512] for each in rows], 0.05)


def test_a_layer_names_every_kernel_that_it_lacks():
    torch.set_default_dtype(torch.float16)
    with pytest.raises(KernelNotBuiltError) as caught:
        KernelcutLatentImpl(**latent_layer(qk_nope_head_dim=384, qk_head_dim=448))
    assert "576/512" in caught.value.select and "448/128" in caught.value.select


def test_what_no_build_serves_is_refused_as_the_layer_is_built():
    with pytest.raises(ValueError, match="head dims are multiples of 8"):
        KernelcutImpl(HEADS, 60, SCALE)
    with pytest.raises(ValueError, match="sliding_window in an MLA layer"):
        KernelcutLatentImpl(**latent_layer(sliding_window=9))
    with pytest.raises(ValueError, match="kv_cache_dtype not supported"):
        chosen(AttentionBackendEnum.CUSTOM, kv_cache_dtype="turboquant_k8v4")


def chosen(slot, **changes):
    layer = {"head_size": 64, "dtype": torch.bfloat16, "kv_cache_dtype": "auto", "block_size": 16}
    config = AttentionSelectorConfig(**layer | changes)
    return current_platform.get_attn_backend_cls(slot, attn_selector_config=config)


def test_only_those_who_choose_kernelcut_get_it():
    register()
    custom = AttentionBackendEnum.CUSTOM
    assert chosen(custom).endswith(".KernelcutBackend")
    assert chosen(custom, use_mla=True).endswith(".KernelcutLatentBackend")
    assert chosen(custom, use_mla=True, use_sparse=True).endswith(".KernelcutSparseBackend")
    assert chosen(None) == AttentionBackendEnum.CPU_ATTN.get_path()


def test_another_plugin_keeps_the_slot(monkeypatch):
    warnings, custom = [], AttentionBackendEnum.CUSTOM
    monkeypatch.setattr(
        "logging.Logger.warning", lambda _, text, *parts, **how: warnings.append(text % parts)
    )
    register_backend(custom, "other.Backend")
    try:
        register()
        assert custom.get_path() == "other.Backend"
        assert "kernelcut" not in chosen(custom)
    finally:
        custom.clear_override()
        register()
    assert any("other.Backend" in text and "VLLM_PLUGINS" in text for text in warnings)
