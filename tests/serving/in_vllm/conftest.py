import pytest
import torch
from python_only_platform import count_calls
from vllm.config import VllmConfig, set_current_vllm_config

from kernelcut.integrations.vllm import register


@pytest.fixture
def model_being_built():
    torch.manual_seed(0)
    register()
    count_calls()
    torch.set_default_dtype(torch.bfloat16)
    with set_current_vllm_config(VllmConfig()):
        yield
    torch.set_default_dtype(torch.float32)
