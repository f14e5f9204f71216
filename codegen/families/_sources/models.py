"""The ``model`` build option: from Hugging Face configs to selector terms."""

from __future__ import annotations

from collections.abc import Hashable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ... import Option, Options, Term, UserError, notice
from ...hooks import Given, load_config
from ..dims import LATENT_DIMS
from ..dtypes import FP8
from ..fp8 import adds_fp8
from . import class_defaults, model_shapes
from .model_fields import HEAD_DIM, LANGUAGE_MODEL, Part
from .model_shapes import Needs, Shape

OPTION = Option(
    "model",
    "a config.json, its folder or a Hugging Face id[@revision], or several with commas",
    adds=True,
)
_REMEDY = (
    "if the config leaves out the defaults of its class, install a transformers that knows this "
    "model, or write head_dim into the config"
)


def terms(options: Options) -> list[Term]:
    found: list[Term] = []
    for model in options.added_up(OPTION.name, ","):
        origin = _origin(model)
        _, needs = read(model)
        for reason in needs.notices:
            notice(f"{origin}: {reason}; select any head dim that the plan lacks")
        with_fp8 = adds_fp8(options.settings)
        found += (term_of(origin, shape, needs.dtypes, with_fp8) for shape in needs.shapes)
        if "bf16" in needs.dtypes and options.settings.get("fp8") != "off":
            found += (_over_fp8_rows(origin, each) for each in needs.shapes if _is_sparse_mla(each))
    return found


def _is_sparse_mla(shape: Shape) -> bool:
    return shape.ops == ("sparse",) and shape.head_dim[1] == LATENT_DIMS


def _over_fp8_rows(origin: str, shape: Shape) -> Term:
    """Engines keep the cache of such a model in FP8 rows that hold their own descales."""
    term = term_of(origin, shape, ("bf16",))
    return replace(term, named={**term.named, "kv": ("e4m3",)})


def term_of(origin: str, shape: Shape, dtypes: tuple[str, ...], with_fp8: bool = False) -> Term:
    named = {"op": shape.ops, **_dtypes(shape.ops, dtypes, with_fp8), "head_dim": (shape.head_dim,)}
    return Term(f"{origin} ({shape.source})", named, optional=not shape.essential)


def read(model: Given) -> tuple[dict[str, Any], Needs]:
    """A model's config as it was saved, and what its attention needs."""
    try:
        config = load_config(model)
        return config, _needs(config)
    except UserError as error:
        raise UserError(f"{_origin(model)}: {error}") from None
    except RecursionError:
        raise UserError(f"{_origin(model)}: its config is nested too deeply") from None


def _origin(model: Given) -> str:
    return f"{model.where}model {model.text!r}"


def _needs(config: dict[str, Any]) -> Needs:
    """Asks transformers for its defaults only where they could matter, since that takes seconds."""
    if not config.get("model_type"):
        return model_shapes.read(config)
    with suppress(UserError):
        needs = model_shapes.read(config)
        # transformers writes every field of the outermost object, but may abridge the inner ones.
        if "transformers_version" in config and not needs.notices and not any(needs.derived):
            return needs
    if whole := class_defaults.filled_in(config):
        return model_shapes.read(_merged(config, whole), is_whole=True)
    try:
        needs = model_shapes.read(config)
    except UserError as error:
        raise UserError(f"{error}; {_REMEDY}") from None
    for path in dict.fromkeys(filter(None, needs.derived)):
        needs.notices.append(f"{path} has no head_dim, so it is derived from the width; {_REMEDY}")
    return needs


def _merged(saved: dict[str, Any], whole: dict[str, Any]) -> dict[str, Any]:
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


def _dtypes(
    ops: tuple[str, ...], own: tuple[str, ...], with_fp8: bool
) -> dict[str, tuple[Hashable, ...]]:
    """FP8 caches come with the default of kv, and the output keeps the model's dtype."""
    if ops == ("indexer",):
        return {"q": ("e4m3",)}
    return {"q": own + FP8, "o": own} if with_fp8 and ops != ("sparse",) else {"q": own}
