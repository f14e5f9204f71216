"""What the installed binary holds."""

from __future__ import annotations

import json
from typing import Any

from kernelcut import _C
from kernelcut.codegen.families.attention import Point


def manifest() -> dict[str, Any]:
    """The kernels of this install, with the options and compilers that built them."""
    contents: dict[str, Any] = json.loads(_C.manifest_json())
    return contents


def point_of(entry: dict[str, Any]) -> Point:
    """The point of one of the manifest's ``requested`` or ``kernels`` entries."""
    qk, v = entry["head_dim"]
    return Point(entry["op"], entry["q"], entry["kv"], entry["o"], (qk, v), entry["page"])


def built_kernel(point: Point, implementation: str) -> str | None:
    """The name of the kernel that the dispatch table holds for a point."""
    op, (q, kv, o) = _C.OPS.index(point.op), map(_C.DTYPES.index, point.dtypes)
    return _C.kernel_name(op, _C.IMPLEMENTATIONS.index(implementation), q, kv, o, *point.head_dim)
