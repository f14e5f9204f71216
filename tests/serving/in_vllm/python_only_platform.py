"""A platform plugin that lets a vLLM with no compiled code run on the CPU.

It stands in for the ops that vLLM would have compiled, and leaves attention to the CPU platform.
"""

import os

CALLS = []  # the arguments of each attention call that reached kernelcut's extension


def choose():
    return f"{__name__}.PythonOnlyPlatform"


def __getattr__(name):
    """vLLM's platforms cannot be imported while vLLM is still looking for one."""
    if name != "PythonOnlyPlatform":
        raise AttributeError(name)
    from vllm.platforms.cpu import CpuPlatform

    class PythonOnlyPlatform(CpuPlatform):
        @classmethod
        def import_kernels(cls):
            _define_ops()

        @classmethod
        def pre_register_and_update(cls, parser=None):
            from vllm.model_executor.models import registry

            # It would import all of vLLM again for each kind of model, to keep CUDA untouched.
            registry._run_in_subprocess = lambda function: function()

        @classmethod
        def check_and_update_config(cls, vllm_config):
            scheduler, cache = vllm_config.scheduler_config, vllm_config.cache_config
            asked = scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens
            caches_prefixes = cache.enable_prefix_caching
            super().check_and_update_config(vllm_config)
            # The CPU platform turns these off for its own MLA kernels, and a GPU does not.
            scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens = asked
            cache.enable_prefix_caching = caches_prefixes
            vllm_config.compilation_config.custom_ops = ["none"]

        @classmethod
        def register_triton_kernel_overrides(cls):
            from vllm.v1.worker.block_table import BlockTable

            super().register_triton_kernel_overrides()
            BlockTable.compute_slot_mapping = _compute_slot_mapping
            count_calls()

    globals()[name] = PythonOnlyPlatform
    return PythonOnlyPlatform


def _define_ops():
    import torch

    def define(schema, function):
        name, _, signature = schema.partition("(")
        torch.library.define(f"_C::{name}", f"({signature}")
        torch.library.impl(f"_C::{name}", "default", function)

    if not hasattr(torch.ops._C, "greedy_argmax"):
        define("init_cpu_memory_env(int[] nodes) -> ()", lambda nodes: None)
        define("greedy_argmax(Tensor logits) -> Tensor", lambda logits: logits.argmax(-1))
        define(
            "rejection_greedy_sample_kernel_impl(Tensor(a!) tokens, Tensor ends, Tensor drafts, "
            "Tensor best, Tensor bonus, Tensor? is_greedy, int longest) -> ()",
            _accept_drafts,
        )


def _accept_drafts(tokens, ends, drafts, best, bonus, is_greedy, longest):
    ends = ends.tolist()
    for row, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
        agreed = int((drafts[start:end] == best[start:end]).cumprod(0).sum())
        accepted = [*best[start:end].tolist(), int(bonus[row])][: agreed + 1]
        tokens[row, : agreed + 1] = tokens.new_tensor(accepted)


def _compute_slot_mapping(table, num_reqs, query_start_loc, positions):
    counts = query_start_loc[: num_reqs + 1].diff()
    rows = positions.new_tensor(range(num_reqs)).repeat_interleave(counts)
    positions, size = positions[: len(rows)], table.block_size
    slots = table.slot_mapping.gpu.fill_(-1)
    slots[: len(rows)] = table.block_table.gpu[rows, positions // size] * size + positions % size


def count_calls():
    from kernelcut import _C

    attention = _C.attention

    def counted(router, call, before_launch):
        lengths = {name: call[name] for name in ("cu_seqlens_q", "seqused_k")}  # vLLM reuses them
        CALLS.append(call | {name: t.clone() for name, t in lengths.items() if t is not None})
        if path := os.getenv("ATTENTION_CALLS_FILE"):
            with open(path, "a") as file:
                print(len(call["q"]), file=file)
        return attention(router, call, before_launch)

    if attention.__module__ != __name__:
        _C.attention = counted
