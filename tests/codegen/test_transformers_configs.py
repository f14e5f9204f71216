"""Every default config of transformers through plan, against the head dims of its model."""

import gc
import inspect
import json
from functools import cache

import pytest
import torch
import transformers
from huggingface_hub import constants
from transformers.models.auto import modeling_auto

# Its pooling head is as wide as its MLP, which no field tells. Only its layers give that one.
BEYOND_THE_CONFIG = {"videoprism": {(256, 256)}}
NAMES_OF_HEAD_DIM = ("qk_head_dim", "head_dim", "attention_head_size", "key_value_proj_dim")
MAPPINGS = [each for name, each in vars(modeling_auto).items() if name.endswith("_MAPPING")]


@cache
def calls_the_registered_attention(module_class):
    code = getattr(inspect.unwrap(module_class.forward), "__code__", None)
    return bool(code) and "ALL_ATTENTION_FUNCTIONS" in code.co_names


def head_dims_of_model(config):
    model_class = next(each[type(config)] for each in MAPPINGS if type(config) in each)
    with torch.device("meta"):
        model = (model_class[0] if isinstance(model_class, tuple) else model_class)(config)
    layers = (vars(m) for m in model.modules() if calls_the_registered_attention(type(m)))
    sized = ((layer, [layer[n] for n in NAMES_OF_HEAD_DIM if layer.get(n)]) for layer in layers)
    head_dims = {(qk[0], layer.get("v_head_dim") or qk[0]) for layer, qk in sized if qk}
    return {tuple(-(-size // 8) * 8 for size in head_dim) for head_dim in head_dims}


@pytest.fixture
def quick_models(monkeypatch):
    """Offline, and with no time spent on weights that are never read."""
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(transformers.PreTrainedModel, "post_init", lambda self: None)
    for layer in (torch.nn.Linear, torch.nn.Embedding, torch.nn.modules.conv._ConvNd):
        monkeypatch.setattr(layer, "reset_parameters", lambda self: None)
    gc.disable()
    yield
    gc.enable()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_plan_selects_the_head_dims_of_every_model(cli, tmp_path, quick_models, fields_alone):
    missed, compared = {}, 0
    for name, config_class in transformers.CONFIG_MAPPING.items():
        try:
            config = config_class()
        except Exception:  # a composite that has no defaults
            continue
        config.to_json_file(tmp_path / "config.json")
        status, out, _ = cli("plan", "--json", model=tmp_path, backends="cpu")
        assert status in (0, 2), name
        try:
            own = head_dims_of_model(config)
        except Exception:  # a part of another model, or one that needs a package or more fields
            continue
        finally:
            gc.collect(0)
        points = json.loads(out)["requested"] if status == 0 else []
        planned = {tuple(point["head_dim"]) for point in points if point["op"] == "prefill"}
        compared += bool(own)
        if own - planned:
            missed[name] = own - planned
    assert missed == {name: dims for name, dims in BEYOND_THE_CONFIG.items() if name in missed}
    assert compared > 300
