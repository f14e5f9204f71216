"""What a declaration's names and values become in C++, and which of them cannot."""

from __future__ import annotations

import keyword
import re
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from ..errors import UserError

_CPP_KEYWORDS = re.compile(
    "alignas|alignof|and|asm|auto|bool|break|case|catch|char|class|concept|const|constexpr|continue"
    "|decltype|default|delete|do|double|else|enum|explicit|export|extern|false|float|for|friend"
    "|goto|if|inline|int|long|mutable|namespace|new|noexcept|not|nullptr|operator|or|private"
    "|protected|public|register|requires|return|short|signed|sizeof|static|struct|switch|template"
    "|this|throw|true|try|typedef|typeid|typename|union|unsigned|using|virtual|void|volatile|while"
    "|xor"
)
# Beside the axes in a unit's template and in the manifest.
_TAKEN = ("name", "backend", "implementation")
TEMPLATE_VARIABLES = (*_TAKEN, "cpp", "kernels")


def check_identifier(what: str, name: object) -> None:
    if not (isinstance(name, str) and name.isidentifier() and name.isascii()):
        raise UserError(f"{what} must be a C++ identifier, got {name!r}")
    if _CPP_KEYWORDS.fullmatch(name):
        raise UserError(f"{what} must be a C++ identifier, but {name!r} is a keyword")


def check_axis(name: str) -> None:
    if keyword.iskeyword(name) or name in _TAKEN:
        raise UserError(f"an axis cannot be called {name!r}, which has a meaning of its own")


def check_distinct(
    what: str, items: Iterable[Any], key: Callable[[Any], Hashable] = lambda item: item
) -> None:
    seen: dict[Hashable, object] = {}
    for item in items:
        if key(item) in seen:
            raise UserError(f"two {what} have one name: {seen[key(item)]!r} and {item!r}")
        seen[key(item)] = item


def word(value: object) -> str:
    """A value as part of an identifier."""
    if isinstance(value, tuple):
        return ("x" if all(isinstance(x, int) for x in value) else "_").join(map(word, value))
    text = str(value).lower() if isinstance(value, bool) else str(value)
    return re.sub(r"\W", "_", re.sub("^-(?=[0-9])", "m", text), flags=re.ASCII)


def literal(value: object) -> str:
    """A tuple becomes a list with no brackets, which suits both <> and {}."""
    if isinstance(value, tuple):
        return ", ".join(map(literal, value))
    return str(value).lower() if isinstance(value, bool) else str(value)
