"""The attention shapes in a Hugging Face config, found by its fields and never by its name."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ...errors import UserError
from ..dtypes import FP8, HALVES, dtype_name

# Each in today's spelling first, and then in older ones.
_LANGUAGE_MODEL = ("text_config", "llm_config", "language_config")
_HEAD_DIM = (
    "head_dim",
    "attention_head_dim",
    "kv_channels",
    "d_kv",
    "d_head",
    "dim_head",
    "attention_head_size",
)
_HEADS = ("num_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads", "heads")
_WIDTH = (
    "hidden_size",
    "n_embd",
    "n_embed",
    "d_model",
    "dim",
    "embed_dim",
    "emb_dim",
    "attention_dim",
    "hidden_dim",
    "width",
)
_DTYPE = ("dtype", "torch_dtype")

# Prefixes of the fields that set some layers apart, and of those that describe a further stack.
_LAYER_KINDS = ("global_", "local_", "swa_", "sliding_")
_STACKS = (
    "decoder_",
    "num_decoder_",
    "encoder_",
    "num_encoder_",
    "speech_encoder_",
    "cross_",
    "conf_",
    "resampler_",
)
_TOWERS = ("vision_config", "audio_config")

_ATTENTION = ("prefill", "decode")


@dataclass(frozen=True)
class Shape:
    ops: tuple[str, ...]
    head_dim: tuple[int, int]
    source: str  # the fields that it was read from
    essential: bool  # otherwise the model's text can be run without it


@dataclass(frozen=True)
class Needs:
    dtypes: tuple[str, ...]
    shapes: list[Shape]
    unread: list[str]  # why a part that is not essential gave no shape


@dataclass(frozen=True)
class _Part:
    """An object of the config, as the layers of one kind see it."""

    fields: Mapping[str, Any]
    path: str = ""
    essential: bool = False
    prefix: str = ""

    def __str__(self) -> str:
        return self.path or "it"

    def own(self, *names: str) -> str | None:
        """The first of these fields that is set. Configs write null for those that are not."""
        prefixed = (self.prefix + name for name in names)
        return next((name for name in prefixed if self.fields.get(name) is not None), None)

    def find(self, *names: str) -> str | None:
        return self.own(*names) or replace(self, prefix="").own(*names)

    def name(self, field: str) -> str:
        return f"{self.path}.{field}" if self.path else field

    def size(self, field: str, least: int = 1) -> int:
        value = self.fields[field]
        if type(value) not in (int, float) or value < least or value % 1:
            raise UserError(
                f"{self.name(field)} must be a positive integer, got {json.dumps(value)}"
            )
        return int(value)

    def needed(self, field: str, because: str, least: int = 1) -> int:
        if found := self.find(field):
            return self.size(found, least)
        raise UserError(f"{self} has {because}, but no {field}")

    def child(self, field: str) -> _Part:
        fields = self.fields[field]
        if not isinstance(fields, dict):
            raise UserError(f"{self.name(field)} must be an object, got {json.dumps(fields)}")
        return _Part(fields, self.name(field))

    def shape(self, ops: tuple[str, ...], qk: int, v: int, source: str) -> Shape:
        return Shape(
            ops, (qk, v), f"{self.path}: {source}" if self.path else source, self.essential
        )


def read(config: Mapping[str, Any]) -> Needs:
    root = _Part(config)
    essential = {part.path: replace(part, essential=True) for part in _language_models(root)}
    others = [part for part in _parts(root) if part.path not in essential]
    shapes: list[Shape] = []
    unread = []
    for part in (*essential.values(), *others):
        for kind in _layer_kinds(part):
            try:
                shapes += [shape for layer in _layers(kind) for shape in _shapes(layer)]
            except UserError as error:
                if kind.essential:
                    raise
                unread.append(str(error))
    return Needs(_dtypes(*essential.values(), root), list(dict.fromkeys(shapes)), unread)


def _parts(part: _Part) -> list[_Part]:
    """Every object that describes attention, or by its name should, however deep."""
    inner = [
        found
        for field, value in part.fields.items()
        if value and isinstance(value, dict) and field != "per_layer_config"
        for found in _parts(part.child(field))
    ]
    if part.own(*_LANGUAGE_MODEL):
        return inner  # heads beside a text_config are a copy of its own, or a projector's
    if _has_heads(part) or _prefixed(part):
        return [part, *inner]
    return inner or ([part] if part.path.endswith((*_LANGUAGE_MODEL, *_TOWERS)) else [])


def _language_models(root: _Part) -> list[_Part]:
    """The parts without which the config counts as unreadable."""
    if field := root.own(*_LANGUAGE_MODEL):
        return _language_models(root.child(field))
    parts = _parts(root)
    if not parts or parts[0].path == root.path:
        return [root]
    named = [p for p in parts if p.path.endswith((*_LANGUAGE_MODEL, "decoder", "decoder_config"))]
    others = [part for part in parts if not part.path.endswith(_TOWERS)]
    # A width without heads, or towers alone, tell of a language model that has lost its fields.
    return named or (others[:1] if others and not root.own(*_WIDTH) else [root])


def _has_heads(part: _Part) -> bool:
    return bool(part.own(*_HEAD_DIM, *_HEADS, "kv_lora_rank"))


def _prefixed(part: _Part, prefixes: tuple[str, ...] = _LAYER_KINDS + _STACKS) -> list[_Part]:
    return list(filter(_has_heads, (replace(part, prefix=prefix) for prefix in prefixes)))


def _layer_kinds(part: _Part) -> list[_Part]:
    """Where all heads have a prefix, as in BART, the first stack stands for the part itself."""
    stacks = _prefixed(part, _STACKS)
    main, *further = [part, *stacks] if _has_heads(part) or not stacks else stacks
    return [main, *_prefixed(part, _LAYER_KINDS), *(replace(p, essential=False) for p in further)]


def _layers(part: _Part) -> Iterator[_Part]:
    field = part.own(*_HEAD_DIM)
    if field and isinstance(sizes := part.fields[field], list) and sizes:
        yield from (replace(part, fields={**part.fields, field: size}) for size in sizes)
    else:
        yield part
    changes = part.fields.get(f"{part.prefix}per_layer_config") or []
    layers = list(changes.values()) if isinstance(changes, dict) else changes
    if not isinstance(layers, list) or not all(isinstance(layer, dict) for layer in layers):
        raise UserError(
            f"{part.name('per_layer_config')} must hold one object for each layer that it changes"
        )
    yield from (replace(part, fields={**part.fields, **layer}) for layer in layers)


def _shapes(part: _Part) -> list[Shape]:
    # Layers with a head dim of their own do not inherit the latent attention of the others.
    find = part.own if part.own(*_HEAD_DIM) else part.find
    latent = filter(None, map(find, ("kv_lora_rank", "qk_nope_head_dim")))
    shapes = _latent(part) if any(map(part.fields.get, latent)) else [_plain(part)]
    return shapes if part.prefix else shapes + _indexed(part, shapes[-1])


def _plain(part: _Part) -> Shape:
    if source := part.find(*_HEAD_DIM):
        qk = part.size(source)
    else:
        # In a tower that has both, hidden_size is the width of its output.
        width = part.find(*(() if part.essential else ("embed_dim",)), *_WIDTH)
        heads = part.find(*_HEADS)
        if width is None or heads is None:
            missing = [names[0] for names, got in ((_WIDTH, width), (_HEADS, heads)) if not got]
            raise UserError(
                f"{part} has no head_dim, and no {' or '.join(missing)} to derive it from"
            )
        qk, rest = divmod(part.size(width), part.size(heads))
        if rest:
            raise UserError(f"{part} has no head_dim, and {width} is not a multiple of {heads}")
        source = f"{width} / {heads}"
    source += f" is {qk}"
    field = part.find("v_head_dim")
    v = part.size(field, least=0) if field else 0
    return part.shape(_ATTENTION, qk, v or qk, f"{source}, {field} is {v}" if v else source)


def _latent(part: _Part) -> list[Shape]:
    """MLA, where head_dim means something else.

    The expanded form takes both ops, since a short prompt goes to decode. It can run the whole
    model, so the absorbed form is not essential.
    """
    because = "the fields of multi-head latent attention"
    nope = part.needed("qk_nope_head_dim", because, least=0)
    rope = part.needed("qk_rope_head_dim", because, least=0)
    v = part.needed("v_head_dim", because)
    source = f"qk_nope_head_dim + qk_rope_head_dim is {nope + rope}, v_head_dim is {v}"
    expanded = part.shape(_ATTENTION, nope + rope, v, source)
    if not part.find("kv_lora_rank") and "kv_lora_rank" in part.fields:
        return [expanded]  # null says that KV is not compressed
    rank = part.needed("kv_lora_rank", because)
    source = f"kv_lora_rank + qk_rope_head_dim is {rank + rope}"
    return [expanded, replace(part, essential=False).shape(("decode",), rank + rope, rank, source)]


def _indexed(part: _Part, cached: Shape) -> list[Shape]:
    """An indexer, and attention over the cached keys that it picks."""
    part, shapes = replace(part, essential=False), []
    if part.fields.get("index_topk"):
        part.needed("index_head_dim", "index_topk")
        source = f"index_topk is {part.size('index_topk')}"
        shapes.append(part.shape(("sparse",), *cached.head_dim, source))
    if field := part.own("index_head_dim", "indexer_head_dim"):
        size = part.size(field, least=0)
        shapes += [part.shape(("indexer",), size, size, f"{field} is {size}")] if size else []
    return shapes


def _dtypes(*parts: _Part) -> tuple[str, ...]:
    """A model is loaded in one dtype.

    A config with none gets the default ones, and so does fp32, which GPUs run in 16 bits.
    """
    for part in parts:
        if field := part.own(*_DTYPE):
            try:
                dtype = dtype_name(part.fields[field])
            except UserError as error:
                raise UserError(f"{part.name(field)}: {error}") from None
            if dtype in FP8:
                raise UserError(f"{field} is {dtype}, which does not tell the activations' dtype")
            return (dtype,) if dtype in HALVES else (*HALVES, dtype)
    return HALVES
