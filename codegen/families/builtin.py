"""The families that every build has: small kernels, which take their dtypes at run time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .. import Axis, Kernel, camel
from .arguments import Call
from .records import Record, RecordedFamily


class Builtin(RecordedFamily[Any]):
    always = True

    def __init__(self, name: str, calls: Sequence[Call], records: Sequence[Record[Any]]) -> None:
        self.name, self.calls, self.records = name, calls, records
        self.axes = (Axis.of_names("op", [name]),)
        self.header, self.params = f"common/{name}_params.h", f"{camel(name)}Params"
        super().__init__()

    def shared_unit_name(self, kernel: Kernel[Any]) -> str:
        return f"builtin_{kernel.implementation.name}"
