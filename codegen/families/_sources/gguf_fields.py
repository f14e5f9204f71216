"""A GGUF file's sizes of attention, under the names of a Hugging Face config."""

from __future__ import annotations

from importlib import import_module
from pathlib import Path
from typing import Any

from ... import UserError

_NAMES = {
    "embedding_length": "hidden_size",
    "attention.head_count": "num_attention_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "v_head_dim",
    "attention.key_length_swa": "swa_head_dim",
    "attention.value_length_swa": "swa_v_head_dim",
    "attention.kv_lora_rank": "kv_lora_rank",
    "attention.indexer.key_length": "index_head_dim",
    "attention.indexer.top_k": "index_topk",
}


class _AtVocabulary(Exception):
    """Holds the fields that came before it."""


def _fields_of(path: Path) -> Any:
    """The vocabulary follows the sizes, and would take the reader 7 s and 600 MB."""

    class Reader(import_module("gguf").GGUFReader):  # type: ignore[misc]
        def _push_field(self, field: Any, *rest: Any, **named: Any) -> Any:
            has_sizes = any(name.endswith(".attention.head_count") for name in self.fields)
            if has_sizes and field.name.startswith("tokenizer."):
                raise _AtVocabulary(self.fields)
            return super()._push_field(field, *rest, **named)

    try:
        return Reader(path).fields
    except _AtVocabulary as stop:
        return stop.args[0]


def read(path: Path) -> dict[str, Any]:
    """It has no dtype, since its weights are widened to whichever one the engine runs in."""
    try:
        fields = _fields_of(path)
    except ImportError:
        raise UserError(f"reading {path} needs the gguf package") from None
    except OSError as error:
        raise UserError(f"cannot read {path.absolute()}: {error.strerror}") from None
    except Exception as error:  # it raises whatever numpy does on the bytes that it finds
        raise UserError(f"{path} is not a whole GGUF file: {error}") from None

    def value(key: str) -> Any:
        return fields[key].contents() if key in fields else None

    def sizes(prefix: str) -> dict[str, Any]:
        return {name: size for key, name in _NAMES.items() if (size := value(f"{prefix}.{key}"))}

    architecture = value("general.architecture")
    if not architecture:
        raise UserError(f"{path} names no architecture: of a split file, name the first part")
    if architecture == "clip":  # a projector, which holds towers alone
        return sizes("clip.vision") or sizes("clip.audio")
    config = sizes(architecture)
    if isinstance(heads := config.get("num_attention_heads"), list):
        config["num_attention_heads"] = max(heads)  # a layer that has no attention counts 0
    if "kv_lora_rank" in config:
        # Where the file has both forms, key_length is that of the absorbed one.
        qk = value(f"{architecture}.attention.key_length_mla") or config.get("head_dim", 0)
        rope = value(f"{architecture}.rope.dimension_count") or 0
        config |= {"qk_rope_head_dim": rope, "qk_nope_head_dim": qk - rope}
        if v := value(f"{architecture}.attention.value_length_mla"):
            config["v_head_dim"] = v
    return config
