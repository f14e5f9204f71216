"""The attention call, with vLLM's signature. The extension validates and allocates."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from kernelcut._ops import attention

if TYPE_CHECKING:
    from torch import Tensor

_FA_VERSIONS = (2, 3, 4)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    max_seqlen_q: int,
    cu_seqlens_q: Tensor,
    max_seqlen_k: int,
    cu_seqlens_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    q_v: Tensor | None = None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] | None = None,
    softcap: float | None = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    return_softmax_lse: bool = False,
    out: Tensor | None = None,
    scheduler_metadata: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    num_splits: int = 0,
    *,
    fa_version: int = 2,
    s_aux: Tensor | None = None,
    lse_base: str = "e",
    num_splits_kv: int | None = None,
    is_mix_batch: bool = True,
    host_kv_lens: object = None,
    output_scale: object = None,
    cp_world_size: int = 1,
    cp_rank: int = 0,
    cp_tot_seqused_k: Tensor | None = None,
    mask_mod: object = None,
    block_sparse_tensors: object = None,
    aux_tensors: object = None,
    aux_tensor_leading_dims: object = None,
    dynamic_causal: Tensor | None = None,
    attention_chunk: int = 0,
    key_ranges: Tensor | None = None,
    attn_mask: Tensor | None = None,
    gather_kv_indices: Tensor | None = None,
    gather_kv_valid_length: Tensor | None = None,
) -> Any:
    """Attention over a batch of sequences of different lengths.

    ``q`` is [tokens, heads, dim], cut into sequences by ``cu_seqlens_q``. ``k`` and ``v`` are

    - packed: [tokens, KV heads, dim], with ``cu_seqlens_k``;
    - padded: [batch, capacity, KV heads, dim], with ``seqused_k``; or
    - paged: [pages, page size, KV heads, dim], with ``seqused_k`` and ``block_table``.

    For MLA, ``v`` may be a view of ``k``'s leading columns, and is then read once. With ``q_v``
    [tokens, heads, v's dim], a score is ``q . k + q_v . v``, and ``softmax_scale`` must be given.

    A query sees a key only if every mask lets it. ``attention_chunk`` keeps it to the keys of its
    own chunk. ``dynamic_causal`` [batch] takes the place of ``causal``. ``key_ranges`` [tokens, up
    to 4, 2] keeps it to the union of half-open ranges. ``attn_mask`` [tokens, width] or [tokens,
    heads, width], or one that broadcasts to [batch, heads, queries, width], covers its sequence's
    last keys, and is boolean or added to the scores. With ``cp_world_size``, key j stands at
    ``j * cp_world_size + cp_rank`` of ``cp_tot_seqused_k`` keys, and rank 0 alone counts a sink.

    ``gather_kv_indices`` [tokens, any count] makes it a call of ``sparse_attention``, with no mask.

    Masks align bottom-right, and a row that sees no key gives 0 with an LSE of -inf. An FP8
    operand needs its descale, except that ``fa_version=4`` takes a missing one for 1. ``s_aux``
    holds each head's sink logit. ``num_splits=1`` gives a token the same bits in any batch and
    step. ``scheduler_metadata`` is the step's plan, from ``get_scheduler_metadata``.
    ``deterministic`` and ``is_mix_batch`` are hints that the kernels have no need of.

    Returns ``out`` [tokens, heads, v's dim], or with ``return_softmax_lse`` the pair of it and
    the fp32 log-sum-exp [heads, tokens] in base ``lse_base``.
    """
    # One test on the usual path, and the search for the culprit only when it fails.
    if (
        dropout_p
        or return_attn_probs
        or not (
            None is host_kv_lens is output_scale is mask_mod
            and None is block_sparse_tensors is aux_tensors is aux_tensor_leading_dims
        )
    ):
        _refuse_unimplemented(locals())
    if softmax_scale is None and q_v is not None:
        _refuse_default_scale(q, q_v)
    if fa_version not in _FA_VERSIONS:
        raise ValueError(fa_version_unsupported_reason(fa_version))
    if num_splits_kv is not None:
        if num_splits not in (0, num_splits_kv):
            raise ValueError(
                f"num_splits_kv must be None or equal num_splits, {num_splits}; got {num_splits_kv}"
            )
        num_splits = num_splits_kv
    call: dict[str, object] = {
        "q": q,
        "k": k,
        "v": v,
        "causal": causal,
        "window_size": window_size,
        "max_seqlen_q": max_seqlen_q,
        "cu_seqlens_q": cu_seqlens_q,
        "max_seqlen_k": max_seqlen_k,
        "cu_seqlens_k": cu_seqlens_k,
        "seqused_k": seqused_k,
        "block_table": block_table,
        "q_v": q_v,
        "q_descale": q_descale,
        "k_descale": k_descale,
        "v_descale": v_descale,
        "softmax_scale": softmax_scale,
        "softcap": softcap,
        "alibi_slopes": alibi_slopes,
        "s_aux": s_aux,
        "num_splits": num_splits,
        "return_softmax_lse": return_softmax_lse,
        "lse_base": lse_base,
        "out": out,
    }
    # Each entry costs host time, and most calls have none of these.
    if (
        attention_chunk
        or cp_rank
        or cp_world_size != 1
        or not (None is dynamic_causal is key_ranges is attn_mask is cp_tot_seqused_k)
    ):
        call |= {
            "attention_chunk": attention_chunk,
            "dynamic_causal": dynamic_causal,
            "key_ranges": key_ranges,
            "attn_mask": attn_mask,
            "cp_world_size": cp_world_size,
            "cp_rank": cp_rank,
            "cp_tot_seqused_k": cp_tot_seqused_k,
        }
    if scheduler_metadata is not None:
        call["scheduler_metadata"] = scheduler_metadata
    if fa_version == 4:
        call["descales_are_optional"] = True
    if gather_kv_indices is not None or gather_kv_valid_length is not None:
        from kernelcut._ops.sparse.gathered import as_sparse

        call = as_sparse(call, gather_kv_indices, gather_kv_valid_length)
    # The package loads this, and so torch, at the first call. An import here would slow each one.
    return attention.op.attend(call)


# Arguments of the signature whose feature no kernel has, and the one value that each may take.
_UNIMPLEMENTED: dict[str, tuple[object, str]] = {
    "dropout_p": (0.0, "dropout"),
    "return_attn_probs": (False, "returning the attention weights"),
    "host_kv_lens": (None, "lengths on the host (pass seqused_k)"),
    "output_scale": (None, "quantised output"),
    "mask_mod": (None, "custom masks"),
    "block_sparse_tensors": (None, "block sparsity"),
    "aux_tensors": (None, "custom masks"),
    "aux_tensor_leading_dims": (None, "custom masks"),
}


def _refuse_unimplemented(arguments: dict[str, object]) -> None:
    for name, (allowed, feature) in _UNIMPLEMENTED.items():
        value = arguments[name]
        if value is not None and (allowed is None or value != allowed):
            got = repr(value) if isinstance(value, int | float) else f"a {type(value).__name__}"
            raise ValueError(
                f"{name} must be {allowed}, because kernelcut does not implement {feature}; "
                f"got {got}"
            )


def _refuse_default_scale(q: object, q_v: object) -> None:
    dims, more = (getattr(each, "shape", ())[-1:] for each in (q, q_v))
    if dims and more and dims[0]:  # else the extension names what is wrong with them
        own, both = dims[0], dims[0] + more[0]
        raise ValueError(
            "softmax_scale must be given with q_v, since libraries differ in its default: vLLM "
            f"takes {own}^-0.5 = {own**-0.5:.4g}, and FlashAttention-3 takes "
            f"{both}^-0.5 = {both**-0.5:.4g}; got None"
        )


def is_fa_version_supported(fa_version: int, device: object = None) -> bool:
    """Versions 2, 3 and 4 name the same kernels here, with every feature, on every device."""
    return fa_version in _FA_VERSIONS


def fa_version_unsupported_reason(fa_version: int, device: object = None) -> str | None:
    """Why ``fa_version`` is refused, or None when it is accepted."""
    if is_fa_version_supported(fa_version, device):
        return None
    return f"fa_version must be 2, 3 or 4; got {fa_version!r}"
