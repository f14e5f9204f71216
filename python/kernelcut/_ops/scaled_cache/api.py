"""The caches of DeepSeek's FP8 path, with the names and signatures of vLLM's functions."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from kernelcut import _C
from kernelcut._ops.cache.api import reshape_and_cache
from kernelcut._ops.registration import Arguments, define_call, is_traced, with_defaults
from kernelcut._ops.scaled_cache import reference
from kernelcut._runtime.routing import current_router
from kernelcut.codegen.families.arguments import Call
from kernelcut.codegen.families.cache import scaled

_FLOAT_SCALES = (None, "", "auto", "float32", "fp8", "fp8_e4m3")


def concat_and_cache_mla(
    kv_c: Tensor,
    k_pe: Tensor,
    kv_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str = "auto",
    scale: Tensor | None = None,
    skip_scale: bool = False,
) -> None:
    """Writes each token's ``kv_c`` and then its ``k_pe`` to ``kv_cache`` [pages, page size, row].

    With ``kv_cache_dtype="fp8_ds_mla"`` a row is 656 bytes (or DeepSeek-V4's 584) and gets descales
    of its own, so ``scale`` is not read, and a ``k_pe`` with no dims is stored as zeros. Any other
    is as in ``reshape_and_cache``, where ``scale`` divides both parts unless ``skip_scale`` is set.
    A negative slot skips its token.
    """
    if kv_cache_dtype == "fp8_ds_mla":
        return _concat_rows(
            {"kv_c": kv_c, "k_pe": k_pe, "kv_cache": kv_cache, "slot_mapping": slot_mapping}
        )

    latent, rope = _one_head("kv_c", kv_c, 2), _one_head("k_pe", k_pe, 2)
    cache, dims = _one_head("kv_cache", kv_cache, 3), [latent.shape[-1], rope.shape[-1]]
    if cache.shape[-1] != sum(dims):
        raise ValueError(
            f"kv_cache must have rows of {sum(dims)} elements with kv_cache_dtype="
            f"{kv_cache_dtype!r}; got shape {list(kv_cache.shape)}"
        )
    if skip_scale:
        scale = kv_c.new_ones(())
    parts = cache[..., : dims[0]], cache[..., dims[0] :]
    return reshape_and_cache(latent, rope, *parts, slot_mapping, kv_cache_dtype, scale, scale)


def cp_gather_and_upconvert_fp8_kv_cache(
    src_cache: Tensor,
    dst: Tensor,
    block_table: Tensor,
    workspace_starts: Tensor,
    batch_size: int,
    seq_starts: Tensor | None = None,
    host_cache: None = None,
    host_row_ids: None = None,
    device_row_ids: None = None,
) -> None:
    """Fills bf16 ``dst`` [tokens, 576] from rows of 656 bytes, or [tokens, 512] without the rope.

    Sequence i starts at row ``workspace_starts[i]`` with its key ``seq_starts[i]``, or its first.
    It ends where the next starts, and the last at the end of ``dst``.
    """
    if host_cache is not None or host_row_ids is not None or device_row_ids is not None:
        raise ValueError(
            "host_cache, host_row_ids and device_row_ids must be None: "
            "kernelcut gathers no rows from the host"
        )
    _gather_rows(
        {
            "src_cache": src_cache,
            "dst": dst,
            "block_table": block_table,
            "workspace_starts": workspace_starts,
            "batch_size": batch_size,
            "seq_starts": seq_starts,
        }
    )


def indexer_k_quant_and_cache(
    k: Tensor,
    kv_cache: Tensor,
    slot_mapping: Tensor,
    quant_block_size: int = 128,
    kv_cache_dtype: str | None = None,
) -> None:
    """Quantises ``k`` [tokens, dim] into the indexer's pages, uint8 [pages, page size, dim + 4].

    Each ``quant_block_size`` values share an fp32 scale, which ``kv_cache_dtype="ue8m0"`` rounds up
    to a power of two. The logits need one scale for each key. A negative slot skips its token.
    """
    if kv_cache_dtype != "ue8m0" and kv_cache_dtype not in _FLOAT_SCALES:
        raise ValueError(f"kv_cache_dtype must be 'ue8m0' or None; got {kv_cache_dtype!r}")
    _insert_index_keys(
        {
            "k": k,
            "kv_cache": kv_cache,
            "slot_mapping": slot_mapping,
            "quant_block_size": quant_block_size,
            "powers_of_two": kv_cache_dtype == "ue8m0",
        }
    )


def cp_gather_indexer_k_quant_cache(
    kv_cache: Tensor, dst_k: Tensor, dst_scale: Tensor, block_table: Tensor, cu_seq_lens: Tensor
) -> None:
    """Copies sequences from the indexer's pages to the pair that ``fp8_mqa_logits`` takes.

    ``dst_k`` is e4m3 [tokens, dim], and ``dst_scale`` is fp32 [tokens] or uint8 [tokens, 4]. Rows
    from ``cu_seq_lens[-1]`` on are left alone.
    """
    _gather_index_keys(
        {
            "kv_cache": kv_cache,
            "dst_k": dst_k,
            "dst_scale": dst_scale,
            "block_table": block_table,
            "cu_seq_lens": cu_seq_lens,
        }
    )


def quantize_and_insert_k_cache(
    k: Tensor,
    k_cache: Tensor,
    slot_mapping: Tensor,
    block_size: int | None = None,
    is_ue8m0: bool = True,
    use_fnuz: bool = False,
    bytes_per_token: int | None = None,
) -> None:
    """Quantises ``k`` [tokens, 512] into DeepSeek-V4's pages, or those of V4.1.

    ``k_cache`` is uint8 [pages, page size, 584 or 528]. As [pages, bytes], it needs ``block_size``
    unless a page has room for just 64 tokens, and ``bytes_per_token`` unless that is 584.
    A negative slot skips its token.
    """
    if not is_ue8m0:
        raise ValueError("is_ue8m0 must be True: these rows have no other descales")
    _refuse_fnuz(use_fnuz)
    _insert_rows(
        {
            "k": k,
            "k_cache": k_cache,
            "slot_mapping": slot_mapping,
            "block_size": block_size,
            "bytes_per_token": bytes_per_token,
        }
    )


def dequantize_and_gather_k_cache(
    out: Tensor,
    k_cache: Tensor,
    seq_lens: Tensor,
    gather_lens: Tensor | None,
    block_table: Tensor,
    block_size: int,
    offset: int,
    use_fnuz: bool = False,
    max_gather_len: int | None = None,
) -> None:
    """Fills bf16 ``out`` [sequences, tokens, 512] from DeepSeek-V4's or V4.1's pages.

    The last ``gather_lens[i]`` of a sequence's ``seq_lens[i]`` keys, or all of them, go to its rows
    from ``offset`` on. The other rows are left alone. ``max_gather_len`` is a hint that the kernels
    have no need of.
    """
    _refuse_fnuz(use_fnuz)
    _gather_last_rows(
        {
            "out": out,
            "k_cache": k_cache,
            "seq_lens": seq_lens,
            "gather_lens": gather_lens,
            "block_table": block_table,
            "block_size": block_size,
            "offset": offset,
        }
    )


def _refuse_fnuz(use_fnuz: bool) -> None:
    if use_fnuz:
        raise ValueError("use_fnuz must be False: kernelcut's FP8 is torch.float8_e4m3fn")


def _one_head(name: str, tensor: Tensor, dims_without: int) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor; got {type(tensor).__name__}")
    if tensor.dim() == dims_without:
        return tensor.unsqueeze(-2)
    if tensor.dim() != dims_without + 1 or tensor.shape[-2] != 1:
        raise ValueError(f"{name} must have {dims_without} dimensions; got {list(tensor.shape)}")
    return tensor


def _runner(call: Call, on_reference: Callable[..., None]) -> Callable[[Arguments], None]:
    """Runs a call on its kernel, on the reference, or in a graph."""

    def now(arguments: Arguments) -> None:
        if getattr(_C, call.name)(current_router.get(), arguments) is NotImplemented:
            on_reference(**with_defaults(call, arguments))

    op = define_call(call, now)
    return lambda arguments: (op if is_traced() else now)(arguments)


_concat_rows = _runner(scaled.CONCAT_ROWS, reference.concat_rows)
_insert_rows = _runner(scaled.INSERT_ROWS, reference.insert_rows)
_insert_index_keys = _runner(scaled.INSERT_INDEX_KEYS, reference.insert_index_keys)
_gather_rows = _runner(scaled.GATHER_ROWS, reference.gather_rows)
_gather_last_rows = _runner(scaled.GATHER_LAST_ROWS, reference.gather_last_rows)
_gather_index_keys = _runner(scaled.GATHER_INDEX_KEYS, reference.gather_index_keys)
