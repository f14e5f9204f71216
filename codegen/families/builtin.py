"""The families that every build has: one small unit each, which takes its dtypes at run time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..axis import Axis, camel
from .arguments import Call
from .records import Record, RecordedFamily


class Builtin(RecordedFamily[Any]):
    always = True

    def __init__(self, name: str, calls: Sequence[Call], records: Sequence[Record[Any]]) -> None:
        self.name, self.calls, self.records = name, calls, records
        self.axes = (Axis.of_names("op", [name]),)
        self.header, self.params = f"common/{name}_params.h", f"{camel(name)}Params"
        super().__init__()
