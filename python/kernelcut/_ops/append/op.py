"""Runs an append: on the cache's kernel, on the reference, or in a graph."""

from __future__ import annotations

from kernelcut import _C
from kernelcut._ops.append import reference
from kernelcut._ops.registration import Arguments, define_call, is_traced, with_defaults
from kernelcut._runtime.routing import current_router
from kernelcut.codegen.families.cache.append import APPEND

_OF_VALUES = ("cache_seqlens", "block_table", "v", "v_cache", "cu_seqlens_k_new", "v_descale")


def append(call: Arguments) -> None:
    """Takes any of APPEND's arguments."""
    if not is_traced():
        _run(call)
        return
    # One op for each cache, since inductor would copy one that shares the other's storage.
    _op(call | {"v": None, "v_cache": None})
    _op({name: call.get(name) for name in _OF_VALUES})


def _run(call: Arguments) -> None:
    if _C.cache_append(current_router.get(), call) is NotImplemented:
        reference.append(with_defaults(APPEND, call))


_op = define_call(APPEND, _run)
