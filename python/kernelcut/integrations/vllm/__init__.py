"""``--attention-backend CUSTOM`` for vLLM, which finds ``register`` through an entry point."""

from __future__ import annotations

from typing import Any

__all__ = ["register"]

_BACKEND = f"{__name__}._dense.KernelcutBackend"


def register() -> None:
    """Takes vLLM's slot ``CUSTOM``, unless another plugin has it. Calling twice is harmless.

    No kernel is loaded until a model asks for that slot.
    """
    from vllm.platforms import current_platform
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    slot = AttentionBackendEnum.CUSTOM
    if not slot.is_overridden():
        register_backend(slot, _BACKEND)
    if current_platform.get_attn_backend_cls.__module__ != __name__:
        _wrap_choice(current_platform, slot)
        _wrap_end_of_loading(current_platform, slot)


def _wrap_choice(platform: Any, slot: Any) -> None:
    """A slot holds one class, where dense, latent and sparse layers each need their own, and the
    CPU platform ignores the slot. So kernelcut answers for its slot in the platform's place."""
    from vllm.logger import init_logger

    platform_choice = platform.get_attn_backend_cls

    def choose(selected_backend: Any, attn_selector_config: Any, *more: Any, **named: Any) -> Any:
        if selected_backend is slot and slot.get_path() == _BACKEND:
            from kernelcut.integrations.vllm._choice import backend_path

            return backend_path(attn_selector_config)
        if selected_backend is slot:
            init_logger("vllm.kernelcut").warning_once(
                "The attention backend CUSTOM is %s, from another plugin, and not kernelcut. "
                "Set VLLM_PLUGINS=kernelcut to load kernelcut's plugin alone.",
                slot.get_path(),
            )
        return platform_choice(selected_backend, attn_selector_config, *more, **named)

    platform.get_attn_backend_cls = choose


def _wrap_end_of_loading(platform: Any, slot: Any) -> None:
    """Some models never ask for a backend. This is the first call that sees all their layers."""
    update_block_size = getattr(platform, "update_block_size_for_backend", None)

    def loaded(vllm_config: Any) -> None:
        if vllm_config.attention_config.backend is slot and slot.get_path() == _BACKEND:
            from kernelcut.integrations.vllm._release import require_release

            require_release()
            from kernelcut.integrations.vllm._layers import warn_of_layers_elsewhere

            warn_of_layers_elsewhere(vllm_config)
        assert update_block_size  # only a vLLM that has this method calls it
        update_block_size(vllm_config)

    platform.update_block_size_for_backend = loaded
