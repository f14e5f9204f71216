"""What the installed binary holds."""

from __future__ import annotations

import json
from functools import cache
from typing import Any

from kernelcut import _C
from kernelcut.codegen import Inventory
from kernelcut.codegen.families import LIBRARY


def manifest() -> dict[str, Any]:
    """The kernels of this install, with the options and compilers that built them."""
    contents: dict[str, Any] = json.loads(_C.manifest_json())
    return contents


@cache
def inventory() -> Inventory:
    """Shared, so never changed."""
    return Inventory(LIBRARY, manifest())
