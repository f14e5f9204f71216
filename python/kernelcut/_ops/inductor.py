"""Keeps inductor from dropping the copy that one of our ops writes to.

Inductor takes ``pool[1].clone()`` for ``pool[1]``, as their sizes and strides agree, and later
copies what a custom op writes from the storage offset that the clone had. That is ``pool[0]``.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch.fx import Node


def keep_written_copies() -> None:
    """For an op's fake, which inductor runs before its passes. Other backends never import them."""
    passes = sys.modules.get("torch._inductor.fx_passes.post_grad")
    if hasattr(passes, "same_meta"):
        _compare_offsets_too(passes)


@cache
def _compare_offsets_too(passes: Any) -> None:
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    same_meta: Callable[[Node, Node], bool] = passes.same_meta

    def interchangeable(copy: Node, source: Node) -> bool:
        return same_meta(copy, source) and (
            not any(map(_is_our_write, copy.users))
            or statically_known_true(
                copy.meta["val"].storage_offset() == source.meta["val"].storage_offset()
            )
        )

    passes.same_meta = interchangeable


def _is_our_write(node: Node) -> bool:
    """Such an op is the first argument of the node that stands for it in a functional graph."""
    return bool(node.args) and getattr(node.args[0], "namespace", None) == "kernelcut"
