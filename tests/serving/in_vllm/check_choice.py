"""Which backend a layer gets."""

from types import SimpleNamespace

import pytest
import torch
from vllm import ModelRegistry
from vllm.config import get_current_vllm_config
from vllm.platforms import current_platform
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend
from vllm.v1.attention.selector import AttentionSelectorConfig

from kernelcut.integrations.vllm import register
from kernelcut.integrations.vllm._dense import KernelcutImpl

pytestmark = pytest.mark.usefixtures("model_being_built")


def test_what_no_build_serves_is_refused_as_the_layer_is_built():
    with pytest.raises(ValueError, match="no kernel takes a head dim above"):
        KernelcutImpl(4, 1024, 1.0)
    with pytest.raises(ValueError, match="KV cache dtype turboquant_k8v4"):
        KernelcutImpl(4, 64, 1.0, kv_cache_dtype="turboquant_k8v4")
    with pytest.raises(ValueError, match="kv_cache_dtype not supported"):
        chosen(AttentionBackendEnum.CUSTOM, kv_cache_dtype="turboquant_k8v4")


@pytest.mark.parametrize(
    ("architecture", "method", "drafter", "extras", "named"),
    [
        ("ErgoForCausalLM", "ngram", "", {"decode_backend": "latency_specialized"}, "latency"),
        ("ZayaForCausalLM", "single_forward", "", {}, "ZAYA"),
        ("BeamForCausalLM", "dflash", "DFlash2BeamDraftModel", {}, "Beam"),
    ],
)
def test_parts_that_reach_into_a_stock_backend(architecture, method, drafter, extras, named):
    assert {architecture, drafter} - {""} <= set(ModelRegistry.get_supported_archs())
    config = get_current_vllm_config()
    config.additional_config = extras
    config.model_config = SimpleNamespace(architecture=architecture)
    config.speculative_config = SimpleNamespace(
        method=method,
        draft_model_config=SimpleNamespace(architectures=[drafter]),
        attention_backend=None,
    )
    with pytest.raises(ValueError, match=f"cannot serve .*{named}"):
        chosen(AttentionBackendEnum.CUSTOM)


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
    assert chosen(custom, kv_cache_dtype="nvfp4").endswith(".KernelcutNvfp4Backend")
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
