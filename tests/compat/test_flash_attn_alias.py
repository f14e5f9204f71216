import importlib.metadata
import importlib.util
import re
import sys
from pathlib import Path
from types import ModuleType

import pytest
import torch
from tensors import ints

from kernelcut import compat

PAGE = Path(__file__).parents[2] / "docs" / "compat.md"


@pytest.fixture
def imports_are_restored(monkeypatch):
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    yield
    for name in [name for name in sys.modules if name.startswith("flash_attn")]:
        del sys.modules[name]


@pytest.fixture
def flash_attn(imports_are_restored):
    compat.install_as_flash_attn()
    return importlib.import_module("flash_attn")


def test_the_name_is_taken_only_on_request(imports_are_restored):
    assert "flash_attn" not in sys.modules
    assert not any(
        file.parts[0].startswith("flash") for file in importlib.metadata.files("kernelcut")
    )
    sys.modules["flash_attn"] = ModuleType("flash_attn")
    with pytest.raises(RuntimeError, match="flash_attn is imported already"):
        compat.install_as_flash_attn()


def test_libraries_find_it_as_they_would_the_package(flash_attn):
    compat.install_as_flash_attn()
    from flash_attn.flash_attn_interface import flash_attn_varlen_qkvpacked_func

    assert flash_attn_varlen_qkvpacked_func is compat.flash_attn_varlen_qkvpacked_func
    assert flash_attn.flash_attn_func is compat.flash_attn_func
    assert importlib.util.find_spec("flash_attn.ops.triton.rotary")
    assert importlib.metadata.version("flash-attn") == flash_attn.__version__ == "2.8.3"
    assert importlib.metadata.packages_distributions()["flash_attn_interface"] == ["flash_attn_3"]
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("flash_attn.modules")


@pytest.mark.except_on("sm80", "sm90")
def test_the_examples_of_the_docs(device, imports_are_restored):
    names = {}
    for code in re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL):
        exec(code, names)
    assert names["k_cache"][1, 17].any() and not names["k_cache"][1, 18].any()
    assert names["padded"][1, 2].any() and not names["padded"][1, 3].any()


def test_padding_round_trip(flash_attn):
    padding = flash_attn.bert_padding
    states, mask = torch.randn(3, 4, 5), torch.tensor([[0, 1, 1, 1], [0, 0, 0, 0], [1, 1, 0, 0]])
    rows, indices, offsets, longest, used = padding.unpad_input(states, mask)
    assert (indices.tolist(), offsets.tolist(), longest) == ([1, 2, 3, 8, 9], [0, 3, 3, 5], 3)
    assert offsets.dtype == used.dtype == torch.int32
    assert torch.equal(rows, padding.index_first_axis(states.flatten(0, 1), indices))
    assert torch.equal(padding.pad_input(rows, indices, 3, 4), states * mask[..., None])

    *_, offsets, longest, used = padding.unpad_input(states, mask, 1 - mask)
    assert (offsets.tolist(), longest, used.tolist()) == ([0, 4, 8, 12], 4, [3, 0, 2])
    lengths = torch.tensor([[1, 2, 0, 0], [4, 0, 0, 0], [1, 0, 0, 0]])
    _, indices, offsets, _ = padding.unpad_input_for_concatenated_sequences(states, lengths)
    assert (indices.tolist(), offsets.tolist()) == ([0, 1, 2, 4, 5, 6, 7, 8], [0, 1, 3, 7, 8])


def turned(x, start, interleaved, pairs=4, scale=1.0):
    """[tokens, heads, dim], by complex products, with the usual frequencies."""
    angles = (start + torch.arange(len(x)))[:, None] * 1e4 ** -(torch.arange(pairs) / pairs)
    pair = torch.arange(pairs)
    real, imaginary = (2 * pair, 2 * pair + 1) if interleaved else (pair, pair + pairs)
    product = (
        torch.complex(x[..., real], x[..., imaginary]) * (scale * (1j * angles).exp())[:, None]
    )
    result = x.clone()
    result[..., real], result[..., imaginary] = product.real, product.imag
    return result


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary_functions(flash_attn, interleaved):
    rotary = flash_attn.layers.rotary
    angles = torch.arange(20)[:, None] * 1e4 ** -(torch.arange(4) / 4)
    tables, x = (angles.cos(), angles.sin()), torch.randn(2, 5, 3, 12)
    wanted = torch.stack([turned(x[0], 7, interleaved), turned(x[1], 2, interleaved)])
    starts = ints([7, 2], "cpu")
    got = rotary.apply_rotary_emb(x, *tables, interleaved, seqlen_offsets=starts)
    torch.testing.assert_close(got, wanted)
    back = rotary.apply_rotary(got, *tables, starts, interleaved=interleaved, conjugate=True)
    torch.testing.assert_close(back, x)
    rotary.apply_rotary_emb(
        x.flatten(0, 1), *tables, interleaved, True, starts, ints([0, 5, 10], "cpu"), 5
    )
    torch.testing.assert_close(x, wanted)
    with pytest.raises(ValueError, match="cos must have 21 rows or more; got 20"):
        rotary.apply_rotary_emb(x, *tables, seqlen_offsets=16)


@pytest.mark.parametrize("scale_base", [None, 16])
def test_the_rotary_module(flash_attn, scale_base):
    module = flash_attn.layers.rotary.RotaryEmbedding(8, 1e4, False, scale_base, "cpu")
    assert type(module)(8, 1e4, False, None, "meta").inv_freq.is_meta
    qkv = torch.randn(1, 5, 3, 2, 12)
    q, k, v = qkv[0].unbind(1)
    rates = (torch.arange(0, 8, 2) + 0.4 * 8) / (1.4 * 8)
    decay = rates ** ((torch.arange(3, 8)[:, None] - 4) / scale_base) if scale_base else 1.0
    wanted = torch.stack([turned(q, 3, False, 4, decay), turned(k, 3, False, 4, 1 / decay), v], 1)

    torch.testing.assert_close(module(qkv.clone(), seqlen_offset=3)[0], wanted)
    by_head = module(qkv.flatten(2, 3).clone(), seqlen_offset=3, num_heads_q=2)
    torch.testing.assert_close(by_head[0], wanted.flatten(1, 2))
    q, kv = module(qkv[:, :, 0].clone(), qkv[:, :, 1:].clone(), 3)
    torch.testing.assert_close(torch.cat([q[0, :, None], kv[0]], 1), wanted)
