"""A small call of every op, through the public API. Each writes all of its results."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from tensors import assert_same_bits
from torch.utils._pytree import tree_leaves

import kernelcut
from kernelcut import distributed

FP8 = torch.float8_e4m3fn


@dataclass
class Sample:
    function: Callable
    arguments: dict
    metadata: tuple[str, ...] = ()  # the arguments that say where to read or write
    written: tuple[str, ...] = ()

    def results(self, function=None):
        """Calls on copies of what is written, and gives those with what is returned."""
        written = {name: self.arguments[name].clone() for name in self.written}
        returned = (function or self.function)(**self.arguments | written)
        return [each for each in tree_leaves([returned, written]) if each is not None]


def assert_same_results(got, wanted):
    for ours, theirs in zip(got, wanted, strict=True):
        assert_same_bits(ours, theirs)


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(dtype)


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def paged_keys(dim, heads=2, v_dim=None, dtype=torch.bfloat16):
    """Three sequences, which use the first two entries of their rows of the table."""
    k = normal(24, 16, heads, dim, dtype=dtype)
    return {
        "k": k,
        "v": k[..., :v_dim] if v_dim else normal(*k.shape, dtype=dtype),
        "seqused_k": ints([128, 20, 70]),
        "block_table": torch.randperm(24).int().view(3, 8),
    }


def attention(keys, dim, heads=4, queries=(40, 1, 4), **options):
    arguments = {
        "q": normal(sum(queries), heads, dim),
        "cu_seqlens_q": ints([0, *queries]).cumsum(0).int(),
        "max_seqlen_q": max(queries),
        "max_seqlen_k": 128,
        "causal": True,
        "return_softmax_lse": True,
        **keys,
        **options,
    }
    names = ("cu_seqlens_q", "cu_seqlens_k", "seqused_k", "block_table")
    metadata = tuple(name for name in names if name in arguments)
    written = tuple(arguments.keys() & {"out"})
    return Sample(kernelcut.flash_attn_varlen_func, arguments, metadata, written)


def paged_attention():
    return attention(paged_keys(128), 128, window_size=(200, 0), s_aux=normal(4))


def packed_attention():
    k, v = normal(2, 218, 2, 128)
    keys = {"k": k, "v": v, "cu_seqlens_k": ints([0, 128, 148, 218])}
    return attention(keys, 128, out=normal(45, 4, 128), return_softmax_lse=False)


def fp8_decode():
    descales = {"k_descale": torch.rand(2), "v_descale": torch.rand(3, 2)}
    return attention(paged_keys(128, dtype=FP8), 128, queries=(1, 1, 2), num_splits=2, **descales)


def planned_decode():
    def plan_and_attend(**call):
        lengths = {name: call[name] for name in ("cu_seqlens_q", "block_table")}
        many = 1 << 16  # heads, for which any sharing pays
        plan = kernelcut.get_scheduler_metadata(
            3, 2, 128, 2 * many, many, 128, call["seqused_k"], page_size=16, **lengths
        )
        return kernelcut.flash_attn_varlen_func(**call, scheduler_metadata=plan)

    keys = paged_keys(128) | {"seqused_k": ints([256, 200, 230])}
    keys["block_table"] = torch.randint(24, (3, 16)).int()
    keys["block_table"][1:, :12] = keys["block_table"][0, :12]
    sample = attention(keys, 128, queries=(1, 1, 2), max_seqlen_k=256)
    return replace(sample, function=plan_and_attend)


def latent_decode():
    return attention(paged_keys(576, 1, 512), 576, heads=16, queries=(1, 2, 1))


def left_padded():
    k_cache, v_cache = normal(2, 3, 64, 2, 128)
    arguments = {
        "q": normal(3, 2, 4, 128),
        "k_cache": k_cache,
        "v_cache": v_cache,
        "cache_leftpad": ints([5, 0, 60]),
    }
    return Sample(kernelcut.compat.flash_attn_with_kvcache, arguments)


def append():
    # Apart, since inductor loses the offset of a view that is cloned and then written by any op.
    k_cache, v_cache = normal(12, 16, 2, 128), normal(12, 16, 2, 128)
    arguments = {
        "q": normal(3, 2, 4, 128),
        "k_cache": k_cache,
        "v_cache": v_cache,
        "k": normal(3, 2, 2, 128),
        "v": normal(3, 2, 2, 128),
        "rotary_cos": normal(64, 16),
        "rotary_sin": normal(64, 16),
        "cache_seqlens": ints([5, 0, 60]),
        "block_table": torch.randperm(12).int().view(3, 4),
        "causal": True,
    }
    metadata, written = ("cache_seqlens",), ("k_cache", "v_cache")
    return Sample(kernelcut.compat.flash_attn_with_kvcache, arguments, metadata, written)


def sparse():
    arguments = {
        "q": normal(4, 16, 576),
        "indices": torch.rand(4, 20).argsort()[:, :12].int(),
        "cu_seqlens_q": ints([0, 1, 3, 4]),
        **paged_keys(576, 1, 512),
    }
    metadata = ("indices", "cu_seqlens_q", "seqused_k", "block_table")
    return Sample(kernelcut.sparse_attention, arguments, metadata)


def sparse_slots():
    """Over rows of 656 bytes, which hold their own descales."""
    parts = normal(24, 16, 1, 512, dtype=FP8), torch.rand(24, 16, 1, 4) + 1, normal(24, 16, 1, 64)
    cache = torch.cat([part.view(torch.uint8) for part in parts], -1)
    indices = torch.randperm(24 * 16)[:280].int().view(4, 70)
    arguments = {"q": normal(4, 16, 576), "k": cache, "v": cache, "indices": indices}
    return Sample(kernelcut.sparse_attention, arguments, ("indices",))


def cache_write():
    arguments = {
        "key": normal(5, 2, 64),
        "value": normal(5, 2, 64),
        "key_cache": normal(3, 16, 2, 64, dtype=FP8),
        "value_cache": normal(3, 16, 2, 64, dtype=FP8),
        "slot_mapping": torch.tensor([47, 0, -1, 17, 16]),
        "k_scale": torch.rand(2),
        "v_scale": torch.rand(()),
    }
    written = ("key_cache", "value_cache")
    return Sample(kernelcut.reshape_and_cache, arguments, ("slot_mapping",), written)


def scaled_write():
    arguments = {
        "kv_c": normal(5, 512),
        "k_pe": normal(5, 64),
        "kv_cache": torch.zeros(3, 16, 656, dtype=torch.uint8),
        "slot_mapping": torch.tensor([47, 0, -1, 17, 16]),
        "kv_cache_dtype": "fp8_ds_mla",
    }
    return Sample(kernelcut.concat_and_cache_mla, arguments, ("slot_mapping",), ("kv_cache",))


def scaled_gather():
    arguments = {
        "kv_cache": torch.randint(100, (6, 16, 132), dtype=torch.uint8),
        "dst_k": normal(40, 128, dtype=FP8),
        "dst_scale": torch.rand(40),
        "block_table": torch.randperm(6).int().view(3, 2),
        "cu_seq_lens": ints([0, 20, 21, 40]),
    }
    metadata, written = ("block_table", "cu_seq_lens"), ("dst_k", "dst_scale")
    return Sample(kernelcut.cp_gather_indexer_k_quant_cache, arguments, metadata, written)


def row_write():
    arguments = {
        "k": normal(5, 512),
        "k_cache": torch.zeros(3, 16, 528, dtype=torch.uint8),
        "slot_mapping": torch.tensor([47, 0, -1, 17, 16]),
    }
    return Sample(kernelcut.quantize_and_insert_k_cache, arguments, ("slot_mapping",), ("k_cache",))


def index_key_write():
    arguments = {
        "k": normal(5, 128),
        "kv_cache": torch.zeros(3, 16, 132, dtype=torch.uint8),
        "slot_mapping": torch.tensor([47, 0, -1, 17, 16]),
    }
    return Sample(kernelcut.indexer_k_quant_and_cache, arguments, ("slot_mapping",), ("kv_cache",))


def row_gather():
    arguments = {
        "src_cache": torch.randint(60, (6, 16, 656), dtype=torch.uint8),
        "dst": normal(40, 576),
        "block_table": torch.randperm(6).int().view(3, 2),
        "workspace_starts": ints([0, 20, 21]),
        "batch_size": 3,
    }
    function = kernelcut.cp_gather_and_upconvert_fp8_kv_cache
    return Sample(function, arguments, ("block_table", "workspace_starts"), ("dst",))


def last_row_gather():
    arguments = {
        "out": normal(3, 21, 512),
        "k_cache": torch.randint(60, (6, 16, 584), dtype=torch.uint8),
        "seq_lens": ints([32, 1, 19]),
        "gather_lens": ints([20, 1, 7]),
        "block_table": torch.randperm(6).int().view(3, 2),
        "block_size": 16,
        "offset": 1,
    }
    metadata = ("seq_lens", "gather_lens", "block_table")
    return Sample(kernelcut.dequantize_and_gather_k_cache, arguments, metadata, ("out",))


def merge_pair():
    arguments = {
        **{name: normal(5, 4, 64) for name in ("prefix_output", "suffix_output", "output")},
        **{name: torch.randn(4, 5) for name in ("prefix_lse", "suffix_lse", "output_lse")},
    }
    return Sample(kernelcut.merge_attn_states, arguments, written=("output", "output_lse"))


def merge_stack():
    arguments = {"v": normal(5, 3, 4, 64), "s": torch.randn(5, 3, 4), "lse_base": "2"}
    return Sample(kernelcut.merge_states, arguments)


def merge_term():
    arguments = {"lses": torch.randn(3, 5, 4), "out": normal(5, 4, 64), "cp_rank": 1}
    return Sample(distributed.correct_attn_out, arguments, written=("out",))


def contiguous_indexer(function, **options):
    arguments = {
        "q": normal(4, 32, 128, dtype=FP8),
        "kv": (normal(300, 128, dtype=FP8), torch.rand(300)),
        "weights": torch.randn(4, 32),
        "cu_seq_len_k_start": ints([0, 3, 3, 200]),
        "cu_seq_len_k_end": ints([299, 150, 4, 300]),
        **options,
    }
    return Sample(function, arguments, ("cu_seq_len_k_start", "cu_seq_len_k_end"))


def paged_indexer(function, cache_name, **options):
    keys, scales = normal(6, 64 * 128, dtype=FP8), torch.rand(6, 64)
    cache = torch.cat([keys.view(torch.uint8), scales.view(torch.uint8)], 1)
    arguments = {
        "q": normal(3, 2, 32, 128, dtype=FP8),
        cache_name: cache.view(6, 64, 1, 132),
        "weights": torch.randn(6, 32),
        "context_lens": ints([128, 70, 99]),
        "block_table": torch.randperm(6).int().view(3, 2),
        **options,
    }
    return Sample(function, arguments, ("context_lens", "block_table"))


def top_k(function, ranges, **options):
    sizes = {"num_rows": 4, "stride0": 300, "stride1": 1, "topk_tokens": 16}
    arguments = {"logits": torch.randn(4, 300), "raw_topk_indices": ints([[0] * 16] * 4)}
    return Sample(
        function, arguments | ranges | sizes | options, tuple(ranges), ("raw_topk_indices",)
    )


SAMPLES = {
    "paged attention": paged_attention,
    "packed attention": packed_attention,
    "FP8 decode": fp8_decode,
    "planned decode": planned_decode,
    "latent decode": latent_decode,
    "left padded": left_padded,
    "append": append,
    "sparse": sparse,
    "sparse slots": sparse_slots,
    "cache write": cache_write,
    "scaled write": scaled_write,
    "scaled gather": scaled_gather,
    "row write": row_write,
    "index key write": index_key_write,
    "row gather": row_gather,
    "last row gather": last_row_gather,
    "merge pair": merge_pair,
    "merge stack": merge_stack,
    "merge term": merge_term,
    "logits": lambda: contiguous_indexer(kernelcut.fp8_mqa_logits),
    "indexer": lambda: contiguous_indexer(kernelcut.indexer_topk, topk=16),
    "paged logits": lambda: paged_indexer(
        kernelcut.fp8_paged_mqa_logits,
        "kv_cache",
        schedule_meta=None,
        max_context_len=128,
        clean_logits=True,
    ),
    "paged indexer": lambda: paged_indexer(kernelcut.indexer_topk, "kv", topk=16),
    "prefill top-k": lambda: top_k(
        kernelcut.top_k_per_row_prefill,
        {"cu_seqlen_ks": ints([0, 3, 3, 200]), "cu_seqlen_ke": ints([299, 150, 4, 300])},
    ),
    "decode top-k": lambda: top_k(
        kernelcut.top_k_per_row_decode, {"seq_lens": ints([300, 9])}, next_n=2
    ),
}


def make_sample(name, device):
    with torch.device(device):
        return SAMPLES[name]()
