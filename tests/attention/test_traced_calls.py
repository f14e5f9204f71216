"""What an eager attention call takes, a traced one takes too."""

import subprocess
import sys

import numpy as np
import pytest
import torch

from kernelcut import flash_attn_varlen_func


class Layer(torch.nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.options = {"max_seqlen_q": 10, "max_seqlen_k": 10, **options}

    def forward(self, q, offsets):
        return flash_attn_varlen_func(
            q, q, q, cu_seqlens_q=offsets, cu_seqlens_k=offsets, **self.options
        )


def inputs():
    return torch.randn(12, 2, 128).bfloat16(), torch.tensor([0, 2, 12], dtype=torch.int32)


@pytest.mark.parametrize(
    "options",
    [
        {"max_seqlen_q": torch.tensor(10), "max_seqlen_k": np.int64(10)},
        {"softmax_scale": 1 / np.sqrt(32), "window_size": (np.int64(3), 0)},
        {"k_descale": 1.0, "v_descale": 1.0},
    ],
    ids=" ".join,
)
def test_numbers_of_other_types(options):
    layer, arguments = Layer(**options), inputs()
    wanted = layer(*arguments)
    torch.compiler.reset()
    assert torch.equal(torch.compile(layer, backend="aot_eager")(*arguments), wanted)


def test_torch_is_loaded_by_the_first_call_which_may_be_traced():
    program = (
        "import sys; from kernelcut import flash_attn_varlen_func as attend\n"
        "print('torch' in sys.modules)\n"
        "import torch\n"
        "q, offsets = torch.ones(2, 1, 128).bfloat16(), torch.tensor([0, 2]).int()\n"
        "traced = torch.compile(attend, backend='aot_eager', fullgraph=True)\n"
        "print(traced(q, q, q, 2, offsets, 2, offsets).equal(q))"
    )
    assert subprocess.check_output([sys.executable, "-c", program]) == b"False\nTrue\n"


def test_an_exported_program_loads_after_importing_every_name(tmp_path):
    layer, arguments = Layer(causal=True), inputs()
    torch.save((arguments, layer(*arguments)), tmp_path / "call.pt")
    torch.export.save(torch.export.export(layer, arguments), tmp_path / "layer.pt2")
    program = (
        "import torch; from kernelcut import *\n"
        "arguments, wanted = torch.load('call.pt')\n"
        "print(torch.equal(torch.export.load('layer.pt2').module()(*arguments), wanted))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path) == b"True\n"
