"""What one config needs: its fields, set right by the layers that its library builds."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ... import UserError
from ..attention.axes import format_head_dim
from . import model_library, model_shapes
from .model_fields import HEAD_DIM, LANGUAGE_MODEL, TOWERS, Part
from .model_files import QUANTISATION, Config, without_weights_and_labels
from .model_library import Answer, Refusal
from .model_shapes import ATTENTION, Needs, Shape, padded

_REMEDY = (
    "if the config leaves out the defaults of its class, install a transformers that knows this "
    "model, or write head_dim into the config"
)
_DRAFTER_FIELDS = ("draft_vocab_size", "eagle_config", "dflash_config", "speculators_config")
_DRAFTER_CLASS = re.compile(r"eagle|draft|speculator|mtp", re.IGNORECASE)


def of(saved: Config, refusal: Refusal | None = None) -> Needs:
    config = without_weights_and_labels(saved)
    answers = _answers(config, refusal)
    needs = _with_layers(config, answers)
    needs.cache = _cache_dtype(saved)
    needs.is_drafter = _is_drafter(config)
    # EAGLE's first drafters call themselves Llamas.
    needs.may_be_drafter = needs.is_drafter or config.get("num_hidden_layers") == 1
    return needs


def _answers(config: Config, refusal: Refusal | None) -> dict[str, Answer]:
    """Of the whole under "", or else of the language model under its field."""
    inner = {name: config[name] for name in LANGUAGE_MODEL if isinstance(config.get(name), dict)}
    answers = {}
    for name, part in {"": config, **inner}.items():
        builds = model_library.can_build(part)
        library = model_library.library_of(part)
        if builds or (library == "transformers" and _may_be_abridged(config)):
            answers[name] = answer = model_library.ask(part, builds, refusal)
            if answer.whole or answer.built:
                break
    return answers


def _may_be_abridged(config: Config) -> bool:
    """Loading transformers takes a build seconds, so it waits only where defaults could matter."""
    with suppress(UserError):
        needs = model_shapes.read(config)
        # transformers writes every field of the outermost object, but may abridge the inner ones.
        return "transformers_version" not in config or bool(needs.notices) or any(needs.derived)
    return True


def _with_layers(config: Config, answers: dict[str, Answer]) -> Needs:
    name, answer = [("", Answer()), *answers.items()][-1]
    found = _shapes_of(answer)
    try:
        needs = _from_fields(config, name, answer.whole)
    except UserError:
        if not found:
            raise
        needs = model_shapes.dtypes_alone(config)
    whole = answers.get("", Answer(unbuilt=_why_unasked(config)))
    needs.fault, needs.unbuilt = whole.fault, whole.unbuilt
    if not found:
        return needs

    # Code that comes with a checkpoint may read fields that the library's class does not.
    if not name and answer.sizes is not None and not config.get("auto_map"):
        sizes = {padded((size, size))[0] for size in answer.sizes}
        needs.shapes = [s for s in needs.shapes if s.ops != ATTENTION or s.head_dim[0] in sizes]
        needs.notices = [text for text in needs.notices if "index_head_dim" in text]
    known = {(shape.ops, shape.head_dim) for shape in needs.shapes}
    is_text = not any(shape.essential for shape in needs.shapes)
    for shape in (each for each in found if (each.ops, each.head_dim) not in known):
        needs.shapes.append(replace(shape, essential=is_text, is_cached=is_text))
        if shape.ops == ATTENTION:
            dims = format_head_dim(shape.head_dim)
            needs.notices.append(f"pip's isolated build reads only fields, and none gives {dims}")
    needs.layers = found
    return needs


def _why_unasked(config: Config) -> str:
    library = model_library.library_of(config)
    return f"{library} is not installed" if library else "it has no model_type"


def _shapes_of(answer: Answer) -> list[Shape]:
    calls = [(ATTENTION, answer.dense), (("sparse",), answer.sparse)]
    shapes = (
        Shape(ops, padded((qk, v)), f"a layer of {answer.built}", essential=True, is_cached=False)
        for ops, dims in calls
        for qk, v in dims
    )
    return list(dict.fromkeys(shapes))


def _from_fields(config: Config, name: str, whole: Config | None) -> Needs:
    if whole:
        merged = {**config, name: _merged(config[name], whole)} if name else _merged(config, whole)
        return model_shapes.read(merged, is_whole=True)
    parts = (config, *map(config.get, LANGUAGE_MODEL))
    if not any(isinstance(part, dict) and part.get("model_type") for part in parts):
        return model_shapes.read(config)
    try:
        needs = model_shapes.read(config)
    except UserError as error:
        raise UserError(f"{error}; {_REMEDY}") from None
    for path in dict.fromkeys(filter(None, needs.derived)):
        needs.notices.append(f"{path} has no head_dim, so it is derived from the width; {_REMEDY}")
    return needs


def _merged(saved: Config, whole: Config) -> Config:
    """The defaults never speak for sizes that the file gives under another name."""
    part = Part(saved)
    overruled = [*HEAD_DIM] if part.own(*HEAD_DIM) else []
    overruled += LANGUAGE_MODEL if part.has_heads else ()
    merged = {name: value for name, value in whole.items() if name not in overruled}
    for name, value in saved.items():
        if isinstance(value, dict) and isinstance(whole.get(name), dict):
            merged[name] = _merged(value, whole[name])
        elif value is not None or name not in merged:
            merged[name] = value
    return merged


def _cache_dtype(fields: Any) -> str | None:
    """That of a checkpoint whose cache was calibrated, which engines then use unasked."""
    if not isinstance(fields, dict):
        return None
    scheme = fields.get("kv_cache_scheme") or fields.get("kv_cache_quant_algo")
    if isinstance(scheme, dict):
        if scheme.get("num_bits") == 4:
            return "nvfp4"
        return "int8" if scheme.get("type") == "int" else "e4m3"
    if isinstance(scheme, str) and scheme.lower() != "none":
        named = (dtype for dtype in ("nvfp4", "int8", "e5m2") if dtype in scheme.lower())
        return next(named, "e4m3")
    inner = (_cache_dtype(fields.get(name)) for name in (*QUANTISATION, *LANGUAGE_MODEL))
    return next(filter(None, inner), None)


def _is_drafter(config: Config) -> bool:
    is_named = _DRAFTER_CLASS.search(str(config.get("architectures")))
    has_fields = any(map(config.get, _DRAFTER_FIELDS))
    return bool(is_named or has_fields) and not any(map(config.get, TOWERS))


def beside(needs: Needs, targets: list[Needs]) -> Needs:
    """Engines run a drafter in the dtypes of its target, whatever its own file says."""
    if not (targets and needs.may_be_drafter):
        return needs
    sources = targets if needs.is_drafter else [needs, *targets]
    return replace(
        needs,
        dtypes=tuple(dict.fromkeys(dtype for source in sources for dtype in source.dtypes)),
        loaded_as=sources[0].loaded_as,
        cache=next((target.cache for target in targets if target.cache), needs.cache),
    )
