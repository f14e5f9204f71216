"""The attention shapes in a Hugging Face config, found by its fields and never by its name."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ... import UserError, unknown
from ..dims import HEAD_DIM_STEP
from ..dtypes import FP8, HALVES, dtype_name
from .model_fields import DTYPE, HEAD_DIM, HEADS, LANGUAGE_MODEL, OTHER_MIXERS, TOWERS, WIDTH, Part
from .model_library import without_nulls

ATTENTION = ("prefill", "decode")
_OF_MODELS = (*HALVES, "fp32")

# An indexer's fields have one of these words in their prefix, or stand in an object that has.
_INDEXER = re.compile(r"(^|_)(index|indexer|dsa|sparse_attention)(_|\.|$)")
_INDEXER_HEAD_DIM = re.compile(rf"{_INDEXER.pattern}(.*[_.])?(head_dim|head_size|index_dim)$")
_TOP_K = re.compile(rf"{_INDEXER.pattern}(.*[_.])?(top_?k|budget)$")
_COUNTS_HEADS = re.compile("CrossAttnDownBlock(2D|Motion|SpatioTemporal)")
_MAX_KINDS = 64  # of layers in one object, each of which is read apart


@dataclass(frozen=True)
class Shape:
    ops: tuple[str, ...]
    head_dim: tuple[int, int]
    source: str  # the fields that it was read from
    essential: bool  # otherwise the model's text can be run without it
    is_cached: bool = True  # whether its keys are those of the KV cache


@dataclass
class Needs:
    dtypes: tuple[str, ...] = ()  # that it may be run in
    loaded_as: str | None = None  # the dtype that transformers gives it, if the config tells
    shapes: list[Shape] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)  # of what gave no shape, or an unsure one
    derived: list[str] = field(default_factory=list)  # paths of language models with no head_dim
    cache: str | None = None  # the dtype that its checkpoint names for the KV cache
    is_drafter: bool = False
    may_be_drafter: bool = False
    layers: list[Shape] = field(default_factory=list)  # as its library builds them
    unbuilt: str = ""  # why no library has built its layers, so that the shapes are unconfirmed
    fault: str = ""  # why no build can run it


def padded(head_dim: tuple[int, int]) -> tuple[int, int]:
    """The head dim that reaches the kernels, once the caller has added zeros to it."""
    qk, v = (size + -size % HEAD_DIM_STEP for size in head_dim)
    return qk, v


def read(config: Mapping[str, Any], is_whole: bool = False) -> Needs:
    """A config that is known to be whole need not have a language model."""
    if heads := _heads_of_unet(Part(config)):
        return replace(dtypes_alone(config), shapes=heads)
    root, needs = Part(config), Needs()
    essential = {part.path: replace(part, essential=True) for part in _language_models(root)}
    others = [part for part in _parts(root) if part.path not in essential]
    errors = []
    for part in (*essential.values(), *others):
        for kind in _layer_kinds(part):
            try:
                for layer in _layers(kind):
                    needs.shapes += _shapes(layer, needs)
            except UserError as error:
                if kind.essential:
                    errors.append(error)
                if kind.has_heads or not kind.essential:
                    needs.notices.append(str(error))
    if errors and not (is_whole and needs.shapes):
        raise errors[0]
    unknown = (name for part in _objects(root) for name in part.not_understood())
    needs.notices += (f"{name} looks like attention, but is not understood" for name in unknown)
    needs.shapes = list(dict.fromkeys(needs.shapes))
    needs.notices = list(dict.fromkeys(needs.notices))
    needs.loaded_as, needs.dtypes = _dtypes(root, list(essential.values()))
    return needs


def dtypes_alone(config: Mapping[str, Any]) -> Needs:
    loaded_as, dtypes = _dtypes(Part(config), [])
    return Needs(dtypes, loaded_as)


def _heads_of_unet(root: Part) -> list[Shape]:
    """In diffusers' blocks of these types, attention_head_dim counts the heads."""
    blocks, widths = (root.fields.get(name) for name in ("down_block_types", "block_out_channels"))
    name = root.own("num_attention_heads", "attention_head_dim")
    if not (name and isinstance(blocks, list) and isinstance(widths, list)):
        return []
    stages = [at for at, block in enumerate(blocks) if _COUNTS_HEADS.fullmatch(str(block))]
    counts = root.fields[name]
    counts = counts if isinstance(counts, list) else [counts] * len(widths)
    shapes = []
    for at, (width, count) in enumerate(zip(widths, counts, strict=False)):
        if at in stages or (stages and at == len(widths) - 1):  # the middle block is as the last
            stage = Part({"block_out_channels": width, name: count}, essential=True)
            size = max(stage.size("block_out_channels") // stage.size(name), 1)
            source = f"{width} channels in {count} heads"
            shapes.append(_shape(stage, ATTENTION, size, size, source))
    return list(dict.fromkeys(shapes))


def _children(part: Part) -> list[Part]:
    """An indexer's object is read with the attention that it serves."""
    children = []
    for name, value in part.fields.items():
        if name == "per_layer_config" or _INDEXER.search(name) or OTHER_MIXERS.search(name):
            continue
        if value and isinstance(value, dict):
            children.append(part.child(name))
        elif isinstance(value, list):
            listed = ((at, each) for at, each in enumerate(value) if isinstance(each, dict))
            children += (Part(each, f"{part.name(name)}[{at}]") for at, each in listed)
    return children


def _objects(part: Part) -> list[Part]:
    return [part, *(found for child in _children(part) for found in _objects(child))]


def _parts(part: Part) -> list[Part]:
    """Every object that describes attention, or by its name should, however deep."""
    inner = [found for child in _children(part) for found in _parts(child)]
    if part.own(*LANGUAGE_MODEL):
        # Heads beside a text_config are a copy of its own, or a projector's.
        part = part.changed(dict.fromkeys((*HEAD_DIM, *HEADS, "kv_lora_rank")))
        return [part, *inner] if any(not view.inherits for view in part.prefixed()) else inner
    if part.has_heads or part.prefixed():
        return [part, *inner]
    return inner or ([part] if part.path.endswith((*LANGUAGE_MODEL, *TOWERS)) else [])


def _language_models(root: Part) -> list[Part]:
    """The parts without which the config counts as unreadable."""
    if name := root.own(*LANGUAGE_MODEL):
        return _language_models(root.child(name))
    parts = _parts(root)
    if not parts or parts[0].path == root.path:
        return [root]
    named = [p for p in parts if p.path.endswith((*LANGUAGE_MODEL, "decoder", "decoder_config"))]
    others = [part for part in parts if not part.path.endswith(TOWERS)]
    # A width without heads, or towers alone, tell of a language model that has lost its fields.
    return named or (others[:1] if others and not root.own(*WIDTH) else [root])


def _layer_kinds(part: Part) -> list[Part]:
    """Where all heads have a prefix, as in BART, the first stack stands for the part itself."""
    kinds = [view for view in part.prefixed() if view.is_layer_kind]
    stacks = [view for view in part.prefixed() if not view.is_layer_kind]
    if len(kinds) + len(stacks) > _MAX_KINDS:
        raise UserError(f"{part} has more than the limit of {_MAX_KINDS} kinds of heads")
    stands_in = stacks and (stacks[0].inherits or not (part.essential and part.own(*WIDTH)))
    main, *further = stacks if stands_in and not part.has_heads else [part, *stacks]
    return [main, *kinds, *(replace(view, essential=False) for view in further)]


def _layers(part: Part) -> list[Part]:
    changes = part.fields.get(f"{part.prefix}per_layer_config") or []
    layers = list(changes.values()) if isinstance(changes, dict) else changes
    if not isinstance(layers, list) or not all(isinstance(each, dict | None) for each in layers):
        raise UserError(
            f"{part.name('per_layer_config')} must hold one object for each layer that it changes"
        )
    distinct = {str(layer): without_nulls(layer) for layer in layers if layer}
    return [*_stages(part), *map(part.changed, distinct.values())]


def _stages(part: Part) -> list[Part]:
    """The part, or a view of it for each entry where its sizes are lists."""
    lists = {
        name: sizes for name, sizes in part.fields.items() if isinstance(sizes, list) and sizes
    }
    if (head_dim := part.own(*HEAD_DIM)) in lists:
        return [part.changed({head_dim: size}) for size in lists[head_dim] if size] or [
            part.changed({head_dim: None})
        ]
    heads, width = part.own(*HEADS), part.own("embed_dim", "hidden_sizes", *WIDTH)
    if head_dim or not heads or not width:
        return [part]
    if width in lists:
        counts = lists.get(heads) or [part.fields[heads]] * len(lists[width])
        pairs = list(zip(lists[width], counts, strict=False))
    elif heads in lists and width.endswith("embed_dim"):
        # That is the first stage's width, and later stages widen as they gain heads.
        pairs = [(part.fields[width], lists[heads][0])]
    else:
        return [part]
    unset = dict.fromkeys(part.prefix + name for name in WIDTH)
    return [part.changed({**unset, width: size, heads: count}) for size, count in pairs]


def _shape(part: Part, ops: tuple[str, ...], qk: int, v: int, source: str) -> Shape:
    if padded((qk, v)) != (qk, v):
        source += f", padded to a multiple of {HEAD_DIM_STEP}"
    source = f"{part.path}: {source}" if part.path else source
    return Shape(ops, padded((qk, v)), source, part.essential, is_cached=part.essential)


def _shapes(part: Part, needs: Needs) -> list[Shape]:
    # Layers with a head dim of their own do not inherit the latent attention of the others.
    find = part.own if part.own(*HEAD_DIM) else part.find
    is_latent = find("qk_nope_head_dim") or (
        find("kv_lora_rank") and not part.is_null("qk_nope_head_dim")
    )
    shapes = _latent(part) if is_latent else _plain(part, needs)
    return shapes if part.prefix else shapes + _indexed(part, shapes[-1], needs)


def _plain(part: Part, needs: Needs) -> list[Shape]:
    has_own_sizes = part.own(*HEADS) and part.own(*WIDTH) and not part.is_layer_kind
    if source := (part.own if has_own_sizes else part.find)(*HEAD_DIM):
        qk = part.size(source)
    else:
        qk, source = _derived(part, needs)
    source += f" is {qk}"
    name = part.find("v_head_dim")
    v = part.size(name) if name else qk
    shapes = [_shape(part, ATTENTION, qk, v, f"{source}, {name} is {v}" if name else source)]
    if (rate := part.own("attention_downsample_rate")) and part.size(rate) > 1:
        narrow = max(qk // part.size(rate), 1)
        shapes.append(_shape(part, ATTENTION, narrow, narrow, f"{source}, divided by {rate}"))
    return shapes


def _derived(part: Part, needs: Needs) -> tuple[int, str]:
    if part.essential:
        needs.derived.append(part.path)
    # In a tower that has both, hidden_size is the width of its output.
    width = part.find(*(() if part.essential else ("embed_dim",)), *WIDTH)
    heads = part.find(*HEADS) or part.find(*HEADS, zero=True)
    if width is None or heads is None:
        missing = [name for name, got in (("hidden_size", width), (HEADS[0], heads)) if not got]
        lacks = " or ".join(part.prefix + name for name in missing)
        raise UserError(f"{part} has no {part.prefix}head_dim, and no {lacks} to derive it from")
    size, rest = divmod(part.size(width), part.size(heads))
    if rest:
        uneven = f"{part} has no head_dim, and {width} is not a multiple of {heads}"
        if not (size and part.fields.get("model_type")):
            raise UserError(uneven)
        needs.notices.append(f"{uneven}, so it is rounded down as transformers does")
    return size, f"{width} / {heads}"


def _latent(part: Part) -> list[Shape]:
    """MLA, where head_dim means something else.

    The expanded form takes both ops, since a short prompt goes to decode. It can run the whole
    model, so the absorbed form is not essential.
    """
    because = "the fields of multi-head latent attention"
    nope = part.needed("qk_nope_head_dim", because, least=0)
    has_rope = not part.is_null("qk_rope_head_dim")
    rope = part.needed("qk_rope_head_dim", because, least=0) if has_rope else 0
    v = nope if part.is_null("v_head_dim") else part.needed("v_head_dim", because)
    source = f"qk_nope_head_dim + qk_rope_head_dim is {nope + rope}, v_head_dim is {v}"
    expanded = _shape(part, ATTENTION, nope + rope, v, source)
    if not part.find("kv_lora_rank") and "kv_lora_rank" in part.fields:
        return [expanded]  # null says that KV is not compressed
    rank = part.needed("kv_lora_rank", because)
    source = f"kv_lora_rank + qk_rope_head_dim is {rank + rope}"
    absorbed = _shape(replace(part, essential=False), ("decode",), rank + rope, rank, source)
    return [replace(expanded, is_cached=False), replace(absorbed, is_cached=part.essential)]


def _indexed(part: Part, cached: Shape, needs: Needs) -> list[Shape]:
    """An indexer, and attention over the cached keys that it picks."""
    fields = dict(part.fields)
    for name, value in part.fields.items():
        if isinstance(value, dict) and _INDEXER.search(name):
            fields |= {f"{name}.{inner}": each for inner, each in value.items()}
    part = replace(part, fields=fields, essential=False)
    top_k, head_dim = (
        next((name for name, value in fields.items() if value and pattern.search(name)), None)
        for pattern in (_TOP_K, _INDEXER_HEAD_DIM)
    )
    shapes = []
    if top_k:
        sparse = _shape(part, ("sparse",), *cached.head_dim, f"{top_k} is {part.size(top_k)}")
        shapes.append(replace(sparse, is_cached=cached.is_cached))
    if head_dim:
        size = part.size(head_dim)
        shapes.append(_shape(part, ("indexer",), size, size, f"{head_dim} is {size}"))
    elif top_k:
        needs.notices.append(f"{part} has {top_k}, but no index_head_dim for its indexer")
    return shapes


def _dtypes(root: Part, language_models: list[Part]) -> tuple[str | None, tuple[str, ...]]:
    """The dtype that transformers loads the model in, and all that it may be run in.

    With none in the config, the weights decide. GPUs run an fp32 model in 16 bits.
    """
    own = next(filter(None, map(_dtype, (*language_models, root))), None)
    # transformers gives the dtype of the whole to every part.
    loaded_as = (_dtype(root) if root.fields.get("model_type") else None) or own
    named = tuple(dict.fromkeys((own or "fp32", loaded_as or "fp32")))
    return loaded_as, _OF_MODELS if "fp32" in named else named


def _dtype(part: Part) -> str | None:
    name = part.own(*DTYPE)
    if name is None or part.fields[name] == "auto":
        return None
    try:
        dtype = dtype_name(part.fields[name])
    except UserError as error:
        raise UserError(f"{part.name(name)}: {error}") from None
    if dtype in FP8:
        raise UserError(f"{name} is {dtype}, which does not tell the activations' dtype")
    if dtype not in _OF_MODELS:  # it is one of caches alone
        raise UserError(f"{part.name(name)}: {unknown('dtype', dtype, _OF_MODELS)}")
    return dtype
