"""What transformers or diffusers makes of a config. Also a script, from stdin to stdout."""

from __future__ import annotations

import gc
import inspect
import json
import subprocess
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import asdict, dataclass, field
from importlib import import_module
from importlib.util import find_spec
from typing import Any

Config = dict[str, Any]
Refusal = Callable[[dict[str, Any]], str]  # why a call with these keywords cannot be served

_TIMEOUT_SECONDS = 120
_RECORDER = "kernelcut_trial"
# The names under which attention modules keep the head dim of their queries.
_HEAD_DIM = ("qk_head_dim", "head_dim", "attention_head_size", "key_value_proj_dim", "dim_head")


@dataclass
class Answer:
    whole: Config | None = None  # the config, with the defaults of its class
    built: str = ""  # the class that was built on the meta device
    unbuilt: str = ""  # or else why none was
    fault: str = ""  # why no build can run the model
    dense: list[list[int]] = field(default_factory=list)  # the head dims, of q and k and of v
    sparse: list[list[int]] = field(default_factory=list)
    # The head dims of every module, whichever attention it calls. None if some are unknown.
    sizes: list[int] | None = None


def library_of(config: Config) -> str | None:
    if isinstance(config.get("_class_name"), str):
        return "diffusers"
    return "transformers" if isinstance(config.get("model_type"), str) else None


def can_build(config: Config) -> bool:
    """Never in an isolated build, which sees no torch."""
    library = library_of(config)
    return bool(library and find_spec(library) and find_spec("torch"))


def ask(config: Config, build: bool, refusal: Refusal | None = None) -> Answer:
    """``refusal`` is used only where torch is loaded already. Otherwise another process answers."""
    library = library_of(config)
    if sys.modules.get("torch") and library and find_spec(library):
        return _answer(config, build, refusal)
    # pip hides the packages of the environment that it builds for through variables, which -E
    # ignores.
    flags = [] if library and find_spec(library) else ["-E"]
    try:
        answer = subprocess.check_output(
            [sys.executable, *flags, __file__],
            input=json.dumps([config, build]).encode(),
            stderr=subprocess.DEVNULL,
            timeout=_TIMEOUT_SECONDS,
        )
    except subprocess.SubprocessError:
        return Answer(unbuilt=f"{library} gave no answer")
    return Answer(**json.loads(answer))


def _answer(config: Config, build: bool, refusal: Refusal | None = None) -> Answer:
    answer, library = Answer(), library_of(config)
    try:
        with _quiet_and_offline():
            if library == "diffusers":
                _ask_diffusers(config, answer)
            else:
                _ask_transformers(config, build, answer, refusal)
    except Exception as error:  # each class has checks and errors of its own
        answer.unbuilt = f"{library} does not build it: {error!r:.200}"
    return answer


@contextmanager
def _quiet_and_offline() -> Iterator[None]:
    import logging
    from unittest.mock import patch

    disabled = logging.root.manager.disable
    logging.disable()
    try:
        with warnings.catch_warnings(), patch("huggingface_hub.constants.HF_HUB_OFFLINE", True):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(disabled)


def _ask_diffusers(config: Config, answer: Answer) -> None:
    import torch

    diffusers = import_module("diffusers")
    model_class = _subclass(diffusers, config["_class_name"], diffusers.ModelMixin)
    if not model_class:
        answer.unbuilt = f"diffusers has no model {config['_class_name']!r:.80}"
        return
    with torch.device("meta"):
        model = model_class.from_config(config)
    sizes = [_size_by_projection(each) for each in model.modules() if hasattr(each, "processor")]
    answer.dense = [[size, size] for size in sizes if size]
    answer.sizes = [size for size in sizes if size] if sizes and all(sizes) else None
    answer.built = f"diffusers' {model_class.__name__}"


def _size_by_projection(layer: Any) -> int | None:
    width = getattr(getattr(layer, "to_q", None), "out_features", None)
    heads = getattr(layer, "heads", None)
    return _size_of(layer) or (width // heads if width and heads else None)


def _size_of(layer: Any) -> int | None:
    sizes = (vars(layer).get(name) for name in _HEAD_DIM)
    return next((size for size in sizes if size and isinstance(size, int)), None)


def _subclass(library: Any, name: object, base: type) -> Any:
    found = getattr(library, str(name), None)
    return found if isinstance(found, type) and issubclass(found, base) else None


def _ask_transformers(saved: Config, build: bool, answer: Answer, refusal: Refusal | None) -> None:
    import transformers

    if saved["model_type"] not in transformers.CONFIG_MAPPING:
        answer.unbuilt = f"transformers has no model {saved['model_type']!r:.80}"
        return
    answer.whole = json.loads(_config_of(saved).to_json_string(use_diff=False))
    if not build:
        return
    _register_recorder(answer, refusal)
    try:
        model = _without_weights(saved, _RECORDER)
    except (KeyError, ValueError):  # as where a model picks a layer's class by the attention's name
        name = type(_without_weights(saved, "eager")).__name__
        answer.fault = f"transformers' {name} cannot be loaded with a registered attention"
        return
    answer.built = f"transformers' {type(model).__name__}"
    layers = [module for module in model.modules() if _takes_any_attention(module)]
    if not layers:
        answer.fault = f"{answer.built} never calls a registered attention"
        return
    answer.dense += _dims_of(layers)  # text alone does not reach the towers
    # A class that the config does not name may lack some of the model's parts.
    if type(model).__name__ in (model.config.architectures or ()) and all(map(_size_of, layers)):
        answer.sizes = [size for size in map(_size_of, model.modules()) if size]
    _run_on_text(model)


def _dims_of(layers: list[Any]) -> Iterator[list[int]]:
    for layer in layers:
        if qk := _size_of(layer):
            yield [qk, vars(layer).get("v_head_dim") or qk]


def _config_of(saved: Config) -> Any:
    """A null may mean something, as "no window" does, or be refused by a class with a default."""
    from transformers import CONFIG_MAPPING

    config_class = CONFIG_MAPPING[saved["model_type"]]
    text = json.dumps(saved)
    with suppress(Exception):
        return config_class.from_dict(json.loads(text))
    return config_class.from_dict(json.loads(text, object_hook=without_nulls))


def without_nulls(fields: Config) -> Config:
    return {name: value for name, value in fields.items() if value is not None}


def _without_weights(saved: Config, attention: str) -> Any:
    import torch
    import transformers

    config, base = _config_of(saved), transformers.PreTrainedModel
    named = (_subclass(transformers, name, base) for name in config.architectures or ())
    model_class = next(filter(None, named), None)
    build: Any = model_class._from_config if model_class else transformers.AutoModel.from_config
    options = {} if model_class else {"trust_remote_code": False}
    with torch.device("meta"):
        return build(config, attn_implementation=attention, **options).eval()


def _takes_any_attention(module: Any) -> bool:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return code is not None and "ALL_ATTENTION_FUNCTIONS" in code.co_names


def _register_recorder(answer: Answer, refusal: Refusal | None) -> None:
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.masking_utils import sdpa_mask

    def record(module: Any, query: Any, key: Any, value: Any, *_: Any, **options: Any) -> Any:
        if refusal and not answer.fault:
            answer.fault = refusal(options)
        calls = answer.dense if options.get("indices") is None else answer.sparse
        calls.append([query.shape[-1], value.shape[-1]])
        return query.new_empty(*query.transpose(1, 2).shape[:3], value.shape[-1]), None

    AttentionInterface.register(_RECORDER, record)
    AttentionMaskInterface.register(_RECORDER, sdpa_mask)


def _run_on_text(model: Any) -> None:
    import torch

    tokens = torch.zeros(1, 16, dtype=torch.long, device="meta")
    decoder = {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
    # The pass ends early in a model that takes no text, or that needs a tensor's values.
    with suppress(Exception), torch.no_grad():
        model(input_ids=tokens, **decoder)


if __name__ == "__main__":
    gc.disable()  # collecting would add a third to the time of the imports
    asked, builds = json.load(sys.stdin)
    if not builds:  # transformers loads in half the time without it
        sys.modules["torch"] = None  # type: ignore[assignment]
    with redirect_stdout(sys.stderr):
        result = _answer(asked, builds)
    json.dump(asdict(result), sys.stdout)
    gc.freeze()
