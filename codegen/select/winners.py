"""The file that ``tune`` writes: for each point and device, which candidate serves which shape."""

from __future__ import annotations

import json
import os
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..declare.family import Family
from ..declare.library import Library
from ..declare.option import Options
from ..declare.tuning import Shape, is_size
from ..errors import UserError, notice
from ..given import read_bytes
from .options import WINNERS

SCHEMA = 1
_MOST_MIB = 16


@dataclass(frozen=True)
class Pick:
    up_to: Shape  # the largest of each size that it serves, where it has a limit
    values: Mapping[str, Hashable]  # of the tuned axes


@dataclass(frozen=True)
class Winners:
    """Of one point on one device. A shape takes the first pick that serves it."""

    family: Family[Any]
    implementation: str
    arch: str  # empty for a backend that has none
    point: Any  # folded, and as Family.untuned gives it
    picks: Sequence[Pick]
    dropped: Mapping[str, str] = field(default_factory=dict)  # why, by the kernel's name

    @property
    def key(self) -> tuple[str, str, str, tuple[int, ...]]:
        return self.family.name, self.implementation, self.arch, self.family.encode(self.point)


def path_of(library: Library, options: Options) -> Path | None:
    name = options.settings.get(WINNERS.name)
    if name is None or name.lower() == "none":
        return None
    return Path(name) if name else (library.templates / f"{library.name}_winners.json").absolute()


def of_build(library: Library, options: Options) -> list[Winners]:
    """A file that the option names must be there. The usual one need not."""
    path = path_of(library, options)
    return load(path, library) if path and (options.settings[WINNERS.name] or path.exists()) else []


def load(path: Path, library: Library) -> list[Winners]:
    """Entries that the declaration has outgrown are left out, so their points get the default."""
    saved = read_bytes(path, _MOST_MIB)
    try:
        data = json.loads(saved)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not JSON: {error}") from None
    schema = data.get("schema") if isinstance(data, dict) else None
    if schema != SCHEMA:
        raise UserError(f"{path}: this version reads winners of schema {SCHEMA}, got {schema!r}")
    if data.get("library") != library.name or not isinstance(data.get("winners"), list):
        raise UserError(f"{path} does not hold the winners of {library.name}")
    winners, outgrown = [], []
    for number, entry in enumerate(data["winners"], 1):
        try:
            winners.append(_parse(entry, library))
        except UserError as error:
            outgrown.append(error)
        except (AttributeError, KeyError, TypeError) as error:
            raise UserError(f"{path}: entry {number} is not as tune writes it: {error!r}") from None
    if outgrown:
        notice(f"{path}: {len(outgrown)} entries are out of date, so tune again: {outgrown[0]}")
    return winners


def _parse(entry: Any, library: Library) -> Winners:
    family = next((each for each in library.families if each.name == entry["family"]), None)
    if not (family and family.tuning):
        raise UserError(f"no family {entry['family']} is tuned")
    if all(each.name != entry["implementation"] for each in family.implementations):
        raise UserError(f"{family.name} has no implementation {entry['implementation']}")
    picks = []
    for pick in entry["picks"]:
        if not all(name in family.tuning.sizes and is_size(n) for name, n in pick["up_to"].items()):
            raise UserError(f"{pick['up_to']} is no shape of {family.name}")
        values = _values(family, pick["use"], family.tuned_axes)
        if not all(family.axis[name].declares(value) for name, value in values.items()):
            raise UserError(f"{pick['use']} is no candidate of {family.name}")
        picks.append(Pick(pick["up_to"], values))
    fixed = _values(family, entry["point"], family.axis.keys() - family.tuned_axes)
    point = family.point(**fixed, **family.candidates[0])
    arch, dropped = str(entry["arch"]), entry.get("dropped", {})
    return Winners(family, entry["implementation"], arch, point, picks, dropped)


def _values(
    family: Family[Any], words: Mapping[str, object], axes: Iterable[str]
) -> dict[str, Any]:
    if words.keys() != set(axes):
        raise UserError(f"the axes of {family.name} have changed")
    return {name: family.axis[name].parse(str(word).lower()) for name, word in words.items()}


def save(path: Path, library: Library, new: Iterable[Winners]) -> None:
    """Keeps what the file has for other points and devices."""
    merged = {each.key: each for each in (*(load(path, library) if path.exists() else ()), *new)}
    entries = [_as_data(merged[key]) for key in sorted(merged) if merged[key].picks]
    text = json.dumps({"schema": SCHEMA, "library": library.name, "winners": entries}, indent=1)
    path = path.resolve()  # a link stays one
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    draft.write_text(f"{text}\n")
    draft.replace(path)


def _as_data(winners: Winners) -> dict[str, object]:
    family = winners.family

    def words(values: Mapping[str, Any]) -> dict[str, str]:
        return {name: family.axis[name].format(value) for name, value in values.items()}

    fields = family.fields(winners.point)
    return {
        "family": family.name,
        "implementation": winners.implementation,
        "arch": winners.arch,
        "point": words({k: value for k, value in fields.items() if k not in family.tuned_axes}),
        "picks": [{"up_to": pick.up_to, "use": words(pick.values)} for pick in winners.picks],
        "dropped": winners.dropped,
    }
