"""What vLLM's source names and the plugin does not serve, each with the reason why it may not.

A new release fails check_source.py with the names that it has added. Serve each, refuse it at
start-up, or list it here.
"""

# Files and folders whose code never meets a layer of kernelcut's.
ELSEWHERE = {
    "the layers are state-space ones, which have backends of their own": (
        "model_executor/layers/mamba/",
        "model_executor/models/bailing_moe_v3.py",
        "models/glm5next/common/kda.py",
        "models/nemotron_shortcut/nvidia/gdp.py",
        "models/nemotron_shortcut/nvidia/mixed_fast.py",
        "models/zaya/nvidia/cca.py",
        "v1/worker/gpu/model_states/recoverssm.py",
    ),
    "the metadata is an indexer's": (
        "model_executor/layers/sparse_mqa_indexer.py",
        "models/glm5next/nvidia/sparse_indexer.py",
        "models/minimax_m3/common/indexer.py",
        "models/minimax_m3/nvidia/indexer_",
    ),
    "the model names its own backend, and the plugin warns of those layers": (
        "model_executor/warmup/minimax_m3_",
        "model_executor/warmup/qwen4_exp_",
        "model_executor/warmup/step5_",
        "models/deepseek_v4/",
        "models/deepseek_v41/",
        "models/dots3_note/",
        "models/hy_v4_flash/",
        "models/inkling/",
        "models/inkling2/",
        "models/minimax_m3/common/sparse_attention.py",
        "models/minimax_m3/nvidia/sparse_attention_",
        "models/nemotron_shortcut/nvidia/sdsa/",
        "models/qwen4_exp/",
        "models/step5/",
    ),
    "it is part of another backend, or first checks that the layer has that backend": (
        "model_executor/layers/hpc/",
        "model_executor/warmup/flashinfer_sparse_mla_warmup.py",
        "models/hy_v4/nvidia/flashmla_sparse.py",
        "models/kimi_k3/nvidia/kv_balanced_mla/",
    ),
    "vLLM refuses the model under another backend than its own": ("models/flint/",),
    "the plugin refuses the decode_backend latency_specialized": (
        "models/ergo/nvidia/specialized_decode/",
        "models/glm5next/nvidia/specialized_decode/",
        "models/kimi_k3/nvidia/specialized_decode/",
        "models/minimax_m3/nvidia/specialized_decode/",
        "models/muse_spark/nvidia/specialized_decode/",
    ),
    "the plugin refuses ZAYA's own speculation, which alone comes here": (
        "models/zaya/nvidia/cutedsl_short_joint_attn.py",
        "models/zaya/nvidia/mixed_graphs.py",
        "models/zaya/nvidia/model.py",
        "models/zaya/nvidia/single_forward_attention.py",
    ),
    "HiSparse is refused": ("distributed/kv_transfer/kv_connector/v1/hisparse/", "v1/hisparse/"),
    "the objects only have the names of attention's": (
        "distributed/kv_transfer/kv_connector/v1/flexkv_connector.py",
        "model_executor/models/gemma4_mm.py",
        "model_executor/models/phi4siglip.py",
        "model_executor/warmup/deep_gemm_warmup.py",
        "v1/worker/gpu/ubatch_utils.py",
    ),
}

_SPARSE_ONLY = "it is read in sparse layers alone, which have it"
_FAST_PREFILL = "vLLM's subclass of the metadata adds them"
_FA4_ONLY = "they are read only once the impl has been found to be FlashAttention-4"
_STOCK_SPARSE = "only the stock sparse impls read them, and the sparse metadata has them"

# The rest go by file: the names, and the reason.
METADATA_FIELDS = {
    "model_executor/layers/attention/mla_attention.py": ("seq_lens", _SPARSE_ONLY),
    "model_executor/layers/attention/sparse_mla_attention.py": (
        "block_size block_table cp_kv_cache_interleave_size kv_gathered prefill_max_seq_len "
        "req_id_per_token topk_start",
        _STOCK_SPARSE,
    ),
    "model_executor/layers/sparse_attn_indexer.py": ("block_table", "it is the indexer's"),
    "model_executor/models/gemma3n.py": ("logits_indices_padded num_logits_indices", _FAST_PREFILL),
    "model_executor/models/gemma4.py": ("logits_indices_padded num_logits_indices", _FAST_PREFILL),
    "model_executor/models/nemotron_decision.py": ("packed", "it is set under FLASH_ATTN alone"),
    "models/deepseek_v32/attention.py": ("seq_lens", _SPARSE_ONLY),
    "models/kimi_k3/nvidia/dsa.py": ("shardq_gather_indices", "it is the indexer's"),
    "models/muse_spark/common/ops/fused_qk_norm_rope_kv.py": (
        "num_decode_tokens num_prefill_tokens q_data_type_decode q_data_type_prefill",
        "they are read from FlashInfer's metadata alone",
    ),
    "models/zaya/nvidia/attention_ops.py": (
        "mm_prefix_query_range_tensor num_prefill_reqs num_prefills rswa_prefix_lens",
        _FA4_ONLY,
    ),
}

IMPL_ATTRIBUTES = {
    "compilation/passes/fusion/muse_glimmer_qk_rope_cache_fusion.py": (
        "_split_kv_cache",
        "the fusion is declined",
    ),
    "model_executor/layers/attention/mla_attention.py": (
        "_w_scale _w_uk_packed _w_uv_packed uses_amx_bmm register_decode_warmup index_group "
        "use_shardq",
        "vLLM does without each when it is absent: AMX, Triton's warm-up, HiSparse and ShardQ",
    ),
    "models/minimax_m3/nvidia/model.py": ("use_cutlass_decode", "it is the sparse layers' own"),
    "models/zaya/nvidia/attention_ops.py": (
        "_descale alibi_slopes logits_soft_cap sliding_window vllm_flash_attn_version",
        _FA4_ONLY,
    ),
}

# The hooks that no class of the plugin overrides.
REFUSED_HOOKS = {  # with the trait of a layer for which vLLM then refuses the backend
    "supports_hisparse": {"use_hisparse": True, "use_mla": True, "use_sparse": True},
    "supports_non_causal_dcp": {"use_mla": True, "use_non_causal": True, "use_dcp": True},
    "supports_non_causal_multi_token_dcp": {
        "use_mla": True,
        "use_non_causal": True,
        "use_dcp": True,
    },
    "supports_rswa": {"use_rswa": True},
}
HOOKS = {
    "vLLM's default answers from what the plugin declares": (
        "supports_block_size supports_dtype supports_kv_cache_dtype"
    ),
    "the default is yes, and that is so": (
        "supports_combination supports_compute_capability supports_kv_connector "
        "supports_device_cpu_query_lens_mismatch"
    ),
    "vLLM's layer refuses a model that needs it": "supports_alibi_sqrt",
    "MLA's common code quantises the output for any backend, and a dense layer goes unfused": (
        "fused_output_quant_supported supports_quant_output"
    ),
    "vLLM runs the same steps unfused": (
        "fused_qk_norm_mrope_kvcache_supported fused_qk_norm_rope_kvcache_supported "
        "fused_rope_kvcache_supported fused_v_norm_kvcache_supported"
    ),
    "without ShardQ, each rank attends with its own heads": "supports_shardq supports_dcp_shardq",
    "it is asked only of the backends for prompts that vLLM picks": "supports_mla_dimensions",
    "it is a connector's or another op's": (
        "supports_args supports_lookahead_block_hashes supports_sleep_mode"
    ),
}

# What the stock backends read and the plugin does not, by the name of its owner in their source.
READ_BY_STOCK = {
    "layer": {
        "they copy scales that the kernels read on the device": (
            "_k_scale_float _q_scale_float _v_scale_float"
        ),
        "it serves a fusion that is declined": "_o_scale_float",
        "the impl is given the same value": "dtype sliding_window",
        "no model of vLLM's sets them": "block_sparsity_hint logical_mask_mod",
        "vLLM refuses its one model under CUSTOM": "doc_range_segments",
    },
    "common_attn_metadata": {
        "they follow from the fields that are read": ("compute_num_computed_tokens num_reqs"),
        "prefill context parallelism is refused": "dcp_local_seq_lens_cpu_upper_bound req_idx",
        "a prompt beside a window is refused": "rswa_prefix_lens",
    },
    "attention_config": {
        "they choose or tune vLLM's own kernels": (
            "backend_per_kind disable_flashinfer_q_quantization flashinfer_paged_backend "
            "flash_attn_max_num_splits_for_cuda_graph sparse_mla_prefill_workspace_factor "
            "use_trtllm_attention"
        ),
        "HiSparse is refused": "hisparse_config",
        "each step says whether it is causal": "use_non_causal",
    },
    "parallel_config": {
        "prefill context parallelism is refused": "prefill_context_parallel_size",
        "it only rules out one of vLLM's kernels": "use_ubatching",
        "each layer is given its own heads": "tensor_parallel_size",
    },
}

# Keywords of the stock impls that the plugin's impls refuse, as Python does any that it lacks.
KEYWORDS = {
    "vLLM passes them to FlexAttention alone": "block_m block_n",
    "vLLM's layer refuses them under any backend but Triton's": "chunk_lookback use_alibi_sqrt",
    "it is passed only to an impl that sets requires_unquantized_query": "unquantized_query",
}
