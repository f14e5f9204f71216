"""Runs tiny models through the FlashAttention backends of diffusers and transformers.

It is a program of its own, because both libraries look for FlashAttention as they are imported.
It prints each backend's kernels, and its error beside that of the model's own attention.
"""

import json
import sys
from unittest import mock

import torch

import kernelcut
from kernelcut import _C

kernelcut.compat.install_as_flash_attn()
DEVICE = sys.argv[1]


def outcome(run, own, exact):
    states = torch.zeros(1, 1, 1, 8, device=DEVICE)
    kernelcut.merge_states(states, states[..., 0], lse_base="e")  # so that no attention came last
    errors = [float((each.detach().float() - exact).norm()) for each in (run(), own)]
    return {"kernels": _C.last_kernels(), "error": errors[0], "own error": errors[1]}


def diffusers_backends():
    from diffusers import FluxTransformer2DModel
    from diffusers.models import attention_dispatch

    # diffusers wraps this call in an op that it registers for CUDA alone.
    wrapper = attention_dispatch._wrapped_flash_attn_3
    wrapper.register_kernel("cpu", wrapper._init_fn)
    model = FluxTransformer2DModel(
        in_channels=8,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=64,
        num_attention_heads=2,
        joint_attention_dim=16,
        pooled_projection_dim=16,
        axes_dims_rope=(16, 24, 24),
    )
    for name, weight in model.named_parameters():
        if "attn" in name and "norm" not in name:
            weight.data *= 4  # or attention would hardly reach the output
    model.to(DEVICE).eval()
    with torch.device(DEVICE):
        inputs = {
            "hidden_states": 3 * torch.randn(2, 20, 8),
            "encoder_hidden_states": torch.randn(2, 7, 16),
            "pooled_projections": torch.randn(2, 16),
        }
        places = {"img_ids": torch.rand(20, 3), "txt_ids": torch.zeros(7, 3)}
        places["timestep"] = torch.zeros(2)

    def run():
        return model(**{name: x.to(model.dtype) for name, x in inputs.items()}, **places).sample

    exact = run().detach()
    model.bfloat16()
    own = run()
    for backend in ("flash", "flash_varlen", "_flash_3", "_flash_varlen_3"):
        model.set_attention_backend(backend)
        yield f"diffusers {backend}", outcome(run, own, exact)


def modernbert_backends():
    from transformers import ModernBertConfig, ModernBertModel
    from transformers.utils import import_utils

    kernelcut.integrations.transformers.register()
    config = ModernBertConfig(
        hidden_size=128,
        intermediate_size=64,
        num_attention_heads=2,
        num_hidden_layers=3,
        local_attention=8,
        initializer_range=0.1,
    )
    model = ModernBertModel(config).to(DEVICE).eval()
    ids = torch.randint(100, (2, 30), device=DEVICE)
    mask = torch.arange(30, device=DEVICE) < ids.new_tensor([[30], [19]])

    def run():
        return model(ids, attention_mask=mask.long()).last_hidden_state[mask]

    exact = run().detach()
    model.bfloat16()
    own = run()
    # transformers offers FlashAttention only on a machine with a GPU, and remembers the answer.
    with mock.patch.object(import_utils, "is_torch_cuda_available", lambda: True):
        for check in import_utils.is_flash_attn_2_available, import_utils.is_flash_attn_3_available:
            check.cache_clear()
            assert check()
    for backend in ("flash_attention_2", "flash_attention_3", "kernelcut"):
        loaded = ModernBertModel._from_config(config, attn_implementation=backend)
        loaded.load_state_dict(model.state_dict())
        model = loaded.to(DEVICE, torch.bfloat16).eval()
        assert model.config._attn_implementation == backend
        yield f"ModernBERT {backend}", outcome(run, own, exact)


torch.manual_seed(0)
print(json.dumps(dict([*diffusers_backends(), *modernbert_backends()])))
