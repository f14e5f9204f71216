"""The ``model`` build option: from Hugging Face configs to selector terms."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, replace

from ... import Option, Options, Term, UserError, notice
from ...hooks import Given
from ..dims import LATENT_DIMS
from ..dtypes import FP8, HALVES
from ..fp8 import adds_fp8
from . import model_files, model_needs
from .model_library import Refusal
from .model_shapes import Needs, Shape

OPTION = Option(
    "model",
    "a model's folder, config, GGUF file or Hugging Face id[@revision], or several with commas",
    adds=True,
)
_MAX_MODELS = 500


@dataclass(frozen=True)
class Model:
    given: Given
    part: str  # of a pipeline
    needs: Needs

    @property
    def name(self) -> str:
        return f"{self.given.text}'s {self.part}" if self.part else self.given.text

    @property
    def origin(self) -> str:
        return _origin(self.given) + (f", {self.part}" if self.part else "")


def terms(options: Options) -> list[Term]:
    found: list[Term] = []
    for model in read(options.added_up(OPTION.name, ",")):
        needs = model.needs
        for reason in needs.notices:
            notice(f"{model.origin}: {reason}; select any head dim that the plan lacks")
        found += terms_of(model, needs.dtypes, adds_fp8(options.settings))
        if "bf16" in needs.dtypes and options.settings.get("fp8") != "off":
            # Engines keep the cache of such a model in FP8 rows that hold their own descales.
            sparse = filter(_is_sparse_mla, needs.shapes)
            found += (_over_cache(model, shape, ("bf16",), "e4m3") for shape in sparse)
    return found


def terms_of(model: Model, dtypes: tuple[str, ...], with_fp8: bool = False) -> Iterator[Term]:
    halves = tuple(dtype for dtype in dtypes if dtype in HALVES)
    for shape in model.needs.shapes:
        yield _term(model, shape, dtypes, with_fp8)
        if model.needs.cache and halves and shape.is_cached:
            yield _over_cache(model, shape, halves, model.needs.cache)


def read(models: Iterable[Given], refusal: Refusal | None = None) -> list[Model]:
    models = list(models)
    if len(models) > _MAX_MODELS:
        raise UserError(f"more models are named than the limit of {_MAX_MODELS}")
    found = [model for given in models for model in _parts(given, refusal)]
    targets = [model.needs for model in found if not model.needs.may_be_drafter]
    return [replace(model, needs=model_needs.beside(model.needs, targets)) for model in found]


def _parts(given: Given, refusal: Refusal | None) -> list[Model]:
    try:
        configs = model_files.configs(given)
        return [Model(given, part, model_needs.of(each, refusal)) for part, each in configs.items()]
    except UserError as error:
        raise UserError(f"{_origin(given)}: {error}") from None
    except RecursionError:
        raise UserError(f"{_origin(given)}: its config is nested too deeply") from None


def _origin(model: Given) -> str:
    return f"{model.where}model {model.text!r}"


def _is_sparse_mla(shape: Shape) -> bool:
    return shape.ops == ("sparse",) and shape.head_dim[1] == LATENT_DIMS


def _term(model: Model, shape: Shape, dtypes: tuple[str, ...], with_fp8: bool = False) -> Term:
    named = {"op": shape.ops, **_dtypes(shape.ops, dtypes, with_fp8), "head_dim": (shape.head_dim,)}
    return Term(f"{model.origin} ({shape.source})", named, optional=not shape.essential)


def _over_cache(model: Model, shape: Shape, dtypes: tuple[str, ...], cache: str) -> Term:
    """The model runs without it, if its user asks for a plain cache."""
    term = _term(model, replace(shape, source=f"{shape.source}, over its cache in {cache}"), dtypes)
    return replace(term, named={**term.named, "kv": (cache,)}, optional=True)


def _dtypes(
    ops: tuple[str, ...], own: tuple[str, ...], with_fp8: bool
) -> dict[str, tuple[Hashable, ...]]:
    """FP8 caches come with the default of kv, and the output keeps the model's dtype."""
    if ops == ("indexer",):
        return {"q": ("e4m3",)}
    return {"q": own + FP8, "o": own} if with_fp8 and ops != ("sparse",) else {"q": own}
