"""A platform plugin that lets a vLLM with no compiled code run on the CPU.

It stands in for the ops that vLLM would have compiled, and leaves attention to the CPU platform.
"""

import gc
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
            gc.collect = lambda *generation: 0  # its ten calls are most of a small engine's start

        @classmethod
        def pre_register_and_update(cls, parser=None):
            from vllm.model_executor.models import registry

            # It would import all of vLLM again for each kind of model, to keep CUDA untouched.
            registry._run_in_subprocess = lambda function: function()

        @classmethod
        def check_and_update_config(cls, vllm_config):
            scheduler, cache = vllm_config.scheduler_config, vllm_config.cache_config
            asked = scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens
            paging = cache.enable_prefix_caching, cache.block_size
            super().check_and_update_config(vllm_config)
            # The CPU platform changes these for its own MLA kernels, and a GPU does not.
            scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens = asked
            cache.enable_prefix_caching, cache.block_size = paging
            vllm_config.compilation_config.custom_ops = ["none"]
            os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"  # a spawned rank imports vLLM again

        @classmethod
        def register_triton_kernel_overrides(cls):
            super().register_triton_kernel_overrides()
            count_calls()

    globals()[name] = PythonOnlyPlatform
    return PythonOnlyPlatform


def _define_ops():
    import torch

    def define(schema, function):
        name, _, signature = schema.partition("(")
        torch.library.define(f"_C::{name}", f"({signature}")
        torch.library.impl(f"_C::{name}", "default", function)

    if not hasattr(torch.ops._C, "init_cpu_memory_env"):
        define("init_cpu_memory_env(int[] nodes) -> ()", lambda nodes: None)
        # No test samples with a top-k or a top-p, but the sampler's warm-up does.
        define(
            "cpu_topk_topp_exact(Tensor(a!) logits, Tensor? k, Tensor? p) -> ()", lambda *_: None
        )
        define(
            "prepack_moe_weight(Tensor weight, Tensor(a!) packed, str isa) -> ()",
            _keep_unpacked,
        )
        define(
            "cpu_fused_moe(Tensor(a!) out, Tensor x, Tensor w13, Tensor w2, Tensor? bias13, "
            "Tensor? bias2, Tensor shares, Tensor experts, bool is_weighted, str act, str isa)"
            " -> ()",
            _mix_experts,
        )


def _keep_unpacked(weight, packed, isa):
    packed.data.copy_(weight)


def _mix_experts(out, x, w13, w2, bias13, bias2, shares, experts, is_weighted, act, isa):
    from torch.nn import functional

    out.zero_()
    for expert in range(len(w13)):
        both = functional.linear(x, w13[expert], None if bias13 is None else bias13[expert])
        if act == "swigluoai":
            gate, up = both[:, ::2].clamp(max=7), both[:, 1::2].clamp(-7, 7)
            hidden = gate * (1.702 * gate).sigmoid() * (up + 1)
        else:
            assert act == "silu"
            gate, up = both.chunk(2, -1)
            hidden = functional.silu(gate) * up
        share = ((experts == expert) * (1 if is_weighted else shares)).sum(-1, keepdim=True)
        out += share * functional.linear(
            hidden, w2[expert], None if bias2 is None else bias2[expert]
        )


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
