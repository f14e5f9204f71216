"""The names that Hugging Face configs give to attention's sizes, and a view that reads them."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ... import UserError

# Each in today's spelling first, and then in older ones.
LANGUAGE_MODEL = ("text_config", "llm_config", "language_config")
TOWERS = ("vision_config", "audio_config")
DTYPE = ("dtype", "torch_dtype")
HEAD_DIM = (
    "head_dim",
    "attention_head_dim",
    "attn_head_dim",
    "kv_channels",
    "d_kv",
    "d_head",
    "dim_head",
    "attention_head_size",
    "head_size",
    "head_width",
    "hidden_size_per_attention_head",
    "hidden_size_per_head",
    "size_per_head",
    "dim_per_head",
    "qk_head_dim",
)
HEADS = (
    "num_attention_heads",
    "n_head",
    "n_heads",
    "num_heads",
    "attention_heads",
    "num_attn_heads",
    "num_head",
    "nhead",
    "nheads",
    "heads",
)
WIDTH = (
    "true_hidden_size",
    "hidden_size",
    "n_embd",
    "n_embed",
    "d_model",
    "dim",
    "embed_dim",
    "emb_dim",
    "attention_dim",
    "hidden_dim",
    "model_dim",
    "width",
    "hidden_sizes",
)

# The first words of prefixes that set some layers apart, and of those that describe a further
# stack. Both take the sizes that they lack from the fields without a prefix.
_LAYER_KINDS = ("global", "local", "swa", "sliding", "full")
_STACKS = ("decoder", "encoder", "speech", "t2u", "cross", "self", "conf", "resampler")

# These have heads too, but no softmax over keys.
OTHER_MIXERS = re.compile(r"(^|_)(linear|lightning|mamba2?|ssm|kda|gdn|gla|delta|rwkv|engram)_")
# Also sizes that no kernel depends on, and those that are read together with another field.
_OTHER_HEADS = re.compile(
    rf"{OTHER_MIXERS.pattern}|(^|_)(index|indexer|dsa|ngram|loss|pointer|prediction|iou|lm"
    r"|multiple|kv|key_value|nope|rope|rotary|v_head_dim)(_|$)"
)
_ABOUT_HEADS = re.compile(
    r"(^|_)n?heads(_|$)|head_?(dim|size|width|channels)|(dim|d|per|n|num)_head(_|$)"
    r"|(^|_)(qk|qkv|key|query)_(dim|channels)"
)


@dataclass(frozen=True)
class Part:
    """An object of the config, as the layers of one kind see it."""

    fields: Mapping[str, Any]
    path: str = ""
    essential: bool = False  # otherwise the model's text can be run without it
    prefix: str = ""

    def __str__(self) -> str:
        return self.path or "it"

    @property
    def is_layer_kind(self) -> bool:
        return self.prefix.partition("_")[0] in _LAYER_KINDS

    @property
    def inherits(self) -> bool:
        return self.is_layer_kind or self.prefix.partition("_")[0] in _STACKS

    @property
    def has_heads(self) -> bool:
        return bool(self.own(*HEAD_DIM, *HEADS, "kv_lora_rank"))

    def own(self, *names: str, zero: bool = False) -> str | None:
        """The first of these fields that is set. Configs write null or 0 for those that are not."""
        unset = (None,) if zero else (None, 0)
        spellings = (form + name for name in names for form in (self.prefix, f"num_{self.prefix}"))
        return next((field for field in spellings if self.fields.get(field) not in unset), None)

    def find(self, *names: str, zero: bool = False) -> str | None:
        """Also under a shorter prefix: decoder_cross_ takes from decoder_, and that from none."""
        found = self.own(*names, zero=zero)
        if found or not self.inherits:
            return found
        return replace(self, prefix=re.sub("[^_]*_$", "", self.prefix)).find(*names, zero=zero)

    def is_null(self, field: str) -> bool:
        """Written, as null. A field that is absent may have been lost, and tells less."""
        return not self.find(field, zero=True) and field in self.fields

    def name(self, field: str) -> str:
        return f"{self.path}.{field}" if self.path else field

    def size(self, field: str, least: int = 1) -> int:
        value = self.fields[field]
        if isinstance(value, list) and len(sizes := {str(v): v for v in value if v}) == 1:
            (value,) = sizes.values()  # one for each layer, and all the same
        if type(value) not in (int, float) or value < least or value % 1:
            raise UserError(
                f"{self.name(field)} must be a positive integer, got {json.dumps(value):.80}"
            )
        return int(value)

    def needed(self, field: str, because: str, least: int = 1) -> int:
        if found := self.find(field, zero=True):
            return self.size(found, least)
        raise UserError(f"{self} has {because}, but no {field}")

    def child(self, field: str) -> Part:
        fields = self.fields[field]
        if not isinstance(fields, dict):
            raise UserError(f"{self.name(field)} must be an object, got {json.dumps(fields):.80}")
        return Part(fields, self.name(field))

    def changed(self, fields: Mapping[str, Any]) -> Part:
        return replace(self, fields={**self.fields, **fields})

    def prefixed(self) -> list[Part]:
        """A view for each prefix that has heads of its own, a decoder's first."""
        prefixes = dict.fromkeys(filter(None, map(_prefix_of, self._sizes_of_heads())))
        ordered = sorted(prefixes, key=lambda prefix: not prefix.startswith("decoder_"))
        return [replace(self, prefix=prefix) for prefix in ordered]

    def not_understood(self) -> list[str]:
        """The fields that look like sizes of attention, and have none of the known names."""
        # A count of heads tells nothing more where their size is given.
        is_sized = bool(self.own(*HEAD_DIM))
        return [
            self.name(field)
            for field in self._sizes_of_heads()
            if _prefix_of(field) is None and not (is_sized and "heads" in field)
        ]

    def _sizes_of_heads(self) -> Iterator[str]:
        for field, value in self.fields.items():
            is_known = field in (*HEAD_DIM, *HEADS)
            is_size = bool(value) and type(value) in (int, float, list)
            looks_so = _ABOUT_HEADS.search(field) or _prefix_of(field)
            if is_size and looks_so and not is_known and not _OTHER_HEADS.search(field):
                yield field


def _prefix_of(field: str) -> str | None:
    """What stands before the longest known name, as ``vision_`` in ``num_vision_heads``."""
    names = [name for name in (*HEAD_DIM, *HEADS) if field.endswith(f"_{name}")]
    return field.removesuffix(max(names, key=len)).removeprefix("num_") if names else None
