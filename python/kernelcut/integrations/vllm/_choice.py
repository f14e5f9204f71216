"""Which of kernelcut's backends serves a layer."""

from __future__ import annotations

from typing import Any

from vllm.config import get_current_vllm_config
from vllm.logger import init_logger
from vllm.platforms import current_platform

from kernelcut._runtime.manifest import inventory
from kernelcut.codegen import Arch
from kernelcut.codegen.families.capabilities import slow_prefill_note
from kernelcut.integrations.vllm._release import require_release


def backend_path(layer: Any) -> str:
    """``layer`` is vLLM's AttentionSelectorConfig. Raises if no build could serve it."""
    require_release()
    if part := _part_tied_to_a_stock_backend(get_current_vllm_config()):
        raise ValueError(f"kernelcut cannot serve {part}, which needs a backend of vLLM's own")
    backend: Any
    if layer.use_sparse:
        from kernelcut.integrations.vllm._sparse import KernelcutSparseBackend as backend
    elif layer.use_mla:
        from kernelcut.integrations.vllm._latent import KernelcutLatentBackend as backend
    elif layer.kv_cache_dtype == "nvfp4":
        from kernelcut.integrations.vllm._dense import KernelcutNvfp4Backend as backend
    else:
        from kernelcut.integrations.vllm._dense import KernelcutBackend as backend

    capability = current_platform.get_device_capability()
    if reasons := backend.validate_configuration(device_capability=capability, **layer._asdict()):
        raise ValueError(f"kernelcut cannot serve this layer: {'; '.join(reasons)}. It is {layer}")
    init_logger("vllm.kernelcut").info_once("Using %s for attention.", backend.__name__)
    if capability:
        _warn_of_slow_prefill(Arch(*capability))
    return ".".join(backend.full_cls_name())


def _warn_of_slow_prefill(arch: Arch) -> None:
    if note := slow_prefill_note(arch, inventory().implementations("cuda", arch)):
        init_logger("vllm.kernelcut").warning_once("kernelcut: %s.", note)


def _part_tied_to_a_stock_backend(config: Any) -> str | None:
    """These reach into that backend without asking for it, and so would fail at the first step."""
    extras, drafting = config.additional_config, config.speculative_config
    if isinstance(extras, dict) and extras.get("decode_backend") == "latency_specialized":
        return "the decode_backend latency_specialized"
    if drafting is None:
        return None
    if config.model_config.architecture == "ZayaForCausalLM" and "_forward" in drafting.method:
        return f"ZAYA's speculation by {drafting.method}"
    drafters = getattr(drafting.draft_model_config, "architectures", ())
    if "DFlash2BeamDraftModel" in drafters and drafting.attention_backend is None:
        return "Beam's DFlash2 drafter"
    return None
