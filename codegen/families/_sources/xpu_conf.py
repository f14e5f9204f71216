"""The ``.conf`` files with which vllm-xpu-kernels chooses its kernels."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

from ... import UserError, unknown
from ...hooks import Given, read_text

# The files name no dtypes: that project builds these for every line.
DTYPES = "q=fp16,bf16 kv=fp16,bf16,e4m3,e5m2"

_MAX_LINES = 5000

# The fields that a line must have, and the flags that it has all or none of.
_FIELDS = {
    "prefill": (("headsize",), ("paged", "causal", "local", "sink", "lse")),
    "decode": (("qgroup", "headsize", "pagesize"), ("causal", "local", "sink")),
}
_FLAGS = ("true", "false")
# MLA's two forms. That project pads V to 192, where a caller of kernelcut need not.
_MLA = {"576": "576/512", "192": "192,192/128"}
# A prefill line says whether KV is paged, but not the size. One kernel serves them all.
_PAGES = {"true": "16", "false": "none", None: "none,16"}


@dataclass(frozen=True)
class Entry:
    """One line, in a selector's spelling."""

    given: Given
    op: str
    head_dim: str
    page: str
    qgroup: str | None = None
    flags: tuple[str, ...] = ()

    @property
    def term(self) -> str:
        return f"op={self.op} head_dim={self.head_dim} page={self.page}"


def read(path: Path) -> list[Entry]:
    # Both kinds of line can have six fields, so the file's name decides where it tells.
    ops = [op for op in _FIELDS if op in path.name.lower()] or list(_FIELDS)
    entries: list[Entry] = []
    lines = read_text(path).removeprefix("\ufeff").splitlines()
    if len(lines) > _MAX_LINES:
        raise UserError(f"{path} has more than the limit of {_MAX_LINES:,} lines")
    for number, line in enumerate(lines, 1):
        given = Given(line.partition("#")[0].strip().rstrip(", \t"), path, number)
        if given.text.lower() == "all":
            entries += (Entry(given, op, "*,192", "*") for op in ops)
        elif given.text:
            with given.blamed():
                entries.append(_entry(given, ops))
    return entries


def _entry(given: Given, ops: list[str]) -> Entry:
    words = [word.strip() for word in given.text.lower().split(",")]
    if len(words) == 1 and words[0].isalpha():
        raise unknown("keyword", given.text, ["all"])
    starts_with_two_sizes = len(words) > 1 and words[1][:1].isdigit()
    op = ops[0] if len(ops) == 1 else "decode" if starts_with_two_sizes else "prefill"
    sizes, flags = _FIELDS[op]
    if len(words) not in (len(sizes), len(sizes) + len(flags)):
        form = f"{','.join(sizes)}[,{','.join(flags)}]"
        raise UserError(f"a {op} line is {form}, got {given.text!r}")

    fields = dict(zip((*sizes, *flags), words, strict=False))
    for name, word in fields.items():
        if name in flags and word not in _FLAGS:
            raise unknown(f"{name} flag", word, _FLAGS)
        if name in sizes and not re.fullmatch("0*[1-9][0-9]*", word):
            raise UserError(f"{name} must be a positive integer, got {word!r}")
    head_dim = fields["headsize"].lstrip("0")
    return Entry(
        given,
        op,
        _MLA.get(head_dim, head_dim),
        fields.get("pagesize") or _PAGES[fields.get("paged")],
        fields.get("qgroup"),
        tuple(word for name, word in fields.items() if name in flags and name != "paged"),
    )
