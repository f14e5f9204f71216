"""The caches of DeepSeek's FP8 path, with the names and signatures of vLLM's functions."""

from __future__ import annotations

from torch import Tensor

from kernelcut import _C
from kernelcut._ops.cache.api import reshape_and_cache
from kernelcut._ops.registration import Arguments, define_call, is_traced, with_defaults
from kernelcut._ops.scaled_cache import reference
from kernelcut._ops.sparse.scaled_rows import EXPONENT_BYTES
from kernelcut._runtime.routing import current_router
from kernelcut.codegen.families.cache.scaled import (
    EXPONENT_ROWS,
    INDEXER_PAGES,
    SCALED_GATHER,
    SCALED_ROWS,
    SCALED_WRITE,
)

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
    of its own, so ``scale`` is not read. Any other is as in ``reshape_and_cache``, where ``scale``
    divides both parts unless ``skip_scale`` is set. A negative slot skips its token.
    """
    _require_tensors(kv_c=kv_c, k_pe=k_pe, kv_cache=kv_cache)
    if kv_cache_dtype == "fp8_ds_mla":
        call = {"values": kv_c, "rope": k_pe, "cache": kv_cache, "slot_mapping": slot_mapping}
        if kv_cache.dim() > 2 and kv_cache.shape[-1] == EXPONENT_BYTES:
            return _write({"layout": EXPONENT_ROWS, **call, "block_size": kv_cache.shape[1]})
        return _write({"layout": SCALED_ROWS, **call})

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
    """Fills bf16 ``dst`` [tokens, 576] from rows of 656 bytes.

    Sequence i starts at row ``workspace_starts[i]`` with its key ``seq_starts[i]``, or its first.
    It ends where the next starts, and the last at the end of ``dst``.
    """
    if host_cache is not None or host_row_ids is not None or device_row_ids is not None:
        raise ValueError(
            "host_cache, host_row_ids and device_row_ids must be None: "
            "kernelcut gathers no rows from the host"
        )
    _require_tensors(src_cache=src_cache, dst=dst, workspace_starts=workspace_starts)
    _gather(
        {
            "layout": SCALED_ROWS,
            "cache": src_cache,
            "out": dst,
            "block_table": block_table,
            "starts_or_lengths": workspace_starts,
            "seq_starts": seq_starts,
            "batch_size": batch_size,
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
    _require_tensors(k=k, kv_cache=kv_cache)
    _write(
        {
            "layout": INDEXER_PAGES,
            "values": k,
            "cache": kv_cache,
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
    _require_tensors(kv_cache=kv_cache, dst_k=dst_k, cu_seq_lens=cu_seq_lens)
    _gather(
        {
            "layout": INDEXER_PAGES,
            "cache": kv_cache,
            "out": dst_k,
            "dst_scale": dst_scale,
            "block_table": block_table,
            "starts_or_lengths": cu_seq_lens,
        }
    )


def quantize_and_insert_k_cache(
    k: Tensor,
    k_cache: Tensor,
    slot_mapping: Tensor,
    block_size: int = 64,
    is_ue8m0: bool = True,
    use_fnuz: bool = False,
) -> None:
    """Quantises ``k`` [tokens, 512] into DeepSeek-V4's pages of ``block_size`` tokens.

    ``k_cache`` is uint8 [pages, block_size, 584], or [pages, bytes]. A negative slot is skipped.
    """
    if not is_ue8m0:
        raise ValueError("is_ue8m0 must be True: rows of 584 bytes have no other descales")
    _refuse_fnuz(use_fnuz)
    _require_tensors(k=k, k_cache=k_cache)
    _write(
        {
            "layout": EXPONENT_ROWS,
            "values": k,
            "cache": k_cache,
            "slot_mapping": slot_mapping,
            "block_size": block_size,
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
) -> None:
    """Fills bf16 ``out`` [sequences, tokens, 512] from DeepSeek-V4's pages.

    The last ``gather_lens[i]`` of a sequence's ``seq_lens[i]`` keys, or all of them, go to its rows
    from ``offset`` on. The other rows are left alone.
    """
    _refuse_fnuz(use_fnuz)
    _require_tensors(out=out, k_cache=k_cache, seq_lens=seq_lens)
    _gather(
        {
            "layout": EXPONENT_ROWS,
            "cache": k_cache,
            "out": out,
            "block_table": block_table,
            "starts_or_lengths": seq_lens,
            "gather_lens": gather_lens,
            "block_size": block_size,
            "offset": offset,
        }
    )


def _require_tensors(**tensors: object) -> None:
    """For the arguments that the extension knows by another name."""
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a torch.Tensor; got {type(tensor).__name__}")


def _refuse_fnuz(use_fnuz: bool) -> None:
    if use_fnuz:
        raise ValueError("use_fnuz must be False: kernelcut's FP8 is torch.float8_e4m3fn")


def _one_head(name: str, tensor: Tensor, dims_without: int) -> Tensor:
    if tensor.dim() == dims_without:
        return tensor.unsqueeze(-2)
    if tensor.dim() != dims_without + 1 or tensor.shape[-2] != 1:
        raise ValueError(f"{name} must have {dims_without} dimensions; got {list(tensor.shape)}")
    return tensor


def _write(call: Arguments) -> None:
    (_write_op if is_traced() else _write_now)(call)


def _gather(call: Arguments) -> None:
    (_gather_op if is_traced() else _gather_now)(call)


def _write_now(call: Arguments) -> None:
    if _C.scaled_cache_write(current_router.get(), call) is NotImplemented:
        reference.write(**with_defaults(SCALED_WRITE, call))


def _gather_now(call: Arguments) -> None:
    if _C.scaled_cache_gather(current_router.get(), call) is NotImplemented:
        reference.gather(**with_defaults(SCALED_GATHER, call))


_write_op = define_call(SCALED_WRITE, _write_now)
_gather_op = define_call(SCALED_GATHER, _gather_now)
