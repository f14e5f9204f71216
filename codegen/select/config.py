"""``kernels.toml``: build options in a file, each value with its line."""

from __future__ import annotations

import re
import sys
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from ..declare.option import Config, Setting
from ..errors import UserError, unknown
from ..given import Given, expanded, read_text

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

SCHEMA = 1

_MAX_DOTS = 1000
_TEXT_OR_COMMENT = re.compile(r"""#.*|"(?:\\.|[^"\\\n])*"?|'[^'\n]*'?""")

# tomllib keeps no positions. These split a text that it has accepted, so they need refuse nothing.
_TOKEN = re.compile(
    "|".join(
        (
            r"#[^\n]*",
            r'"""(?:\\.|[^\\])*?"{3,5}',
            r"'''.*?'{3,5}",
            r'"(?:\\.|[^"\\])*"',
            r"'[^']*'",
            r"[][,=]",
            r"""[^][,=#"'\s\ufeff]+""",
        )
    ),
    re.DOTALL,
)


class _Token(NamedTuple):
    text: str
    line: int


def find(name: str, presets: Path | None) -> Path:
    """The file that the ``config`` option names: a path, or a preset."""
    path = expanded(name)
    if path.is_dir() and (path / "kernels.toml").exists():
        return path / "kernels.toml"
    if path.is_file() or presets is None or not re.fullmatch(r"[\w-]+", name):
        return path
    shipped = {preset.stem: preset for preset in sorted(presets.glob("*.toml"))}
    if name.lower() not in shipped:
        raise UserError(f"there is no {path.absolute()}, and {unknown('preset', name, shipped)}")
    return shipped[name.lower()]


def load(path: Path, options: Collection[str]) -> Config:
    config = parse(path, read_text(path))
    for name, setting in config.settings.items():
        if name not in (*options, "schema"):
            where = f"{path}:{setting.line}"
            raise UserError(f"{where}: {unknown('option', name, ['schema', *options])}")
    return config


def parse(path: Path, text: str) -> Config:
    # tomllib's time and memory grow with the square of a dotted key's length.
    if _TEXT_OR_COMMENT.sub("", text).count(".") > _MAX_DOTS:
        raise UserError(f"{path} has more than the limit of {_MAX_DOTS:,} dots outside quotes")
    try:
        values = tomllib.loads(text.removeprefix("\ufeff"))
    except tomllib.TOMLDecodeError as error:
        raise _syntax_error(path, text, str(error)) from None
    except RecursionError:
        raise UserError(f"{path}: its lists or tables are nested too deeply") from None
    except ValueError as error:  # an integer of thousands of digits
        raise UserError(f"{path}: {error}") from None
    tokens = list(_tokens(text))

    settings: dict[str, Setting] = {}
    start = 0
    for key, value in values.items():
        where, name = f"{path}:{tokens[start].line}", key.lower()
        listed = value if isinstance(value, list) else [value]
        if name == "schema" and value not in (SCHEMA, str(SCHEMA)):
            raise UserError(f"{where}: this version reads schema = {SCHEMA}, got {value!r}")
        if not all(isinstance(item, str | int | float) for item in listed):
            raise UserError(
                f"{where}: {key} must be text or a list of texts; the file has no [tables]"
            )
        if name in settings:
            raise UserError(f"{where}: {name} is given twice")
        start += 2  # past the name and its =
        end = start
        while isinstance(value, list) and tokens[end].text != "]":
            end += 1
        own = tuple(tokens[start : end + 1])
        settings[name] = Setting(tuple(_items(path, listed, own)), own[0].line)
        start = end + 1
    return Config(path, text, settings)


def _items(path: Path, values: list[object], tokens: tuple[_Token, ...]) -> Iterator[Given]:
    literals = (token for token in tokens if token.text not in ("[", "]", ","))
    for value, token in zip(values, literals, strict=True):
        # TOML drops a line break that directly follows the opening quotes.
        dropped = bool(re.match(r"""(\"{3}|'{3})\r?\n""", token.text))
        yield Given(value if isinstance(value, str) else token.text, path, token.line + dropped)


def _tokens(text: str) -> Iterator[_Token]:
    line, counted = 1, 0
    for match in _TOKEN.finditer(text):
        line += text.count("\n", counted, match.start())
        counted = match.start()
        if not match[0].startswith("#"):
            yield _Token(match[0], line)


def _syntax_error(path: Path, text: str, message: str) -> UserError:
    lines = text.rstrip().split("\n")
    position = re.search(r"at line (\d+)", message)
    line = min(int(position[1]), len(lines)) if position else len(lines)
    hint = "; text goes in quotes" if message.startswith("Invalid value") else ""
    # A no-break space would look like any other, and a bare CR would write over the line's start.
    shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in lines[line - 1].strip()[:200])
    return UserError(f"{path}:{line}: not TOML: {message}{hint}\n  {shown}")
