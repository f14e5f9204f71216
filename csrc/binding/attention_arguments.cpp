#include "binding/attention_arguments.h"

#include <algorithm>
#include <cmath>

#include "binding/dispatch.h"
#include "binding/overlap.h"
#include "binding/views.h"
#include "common/latent.h"

namespace kernelcut {
namespace {

int checked_head_dim(const Tensor& tensor) {
  if (tensor.size(-1) == 0 || tensor.size(-1) % kHeadDimStep != 0) {
    reject(tensor, "have a head dim that is a positive multiple of ", kHeadDimStep);
  }
  return checked_size(tensor, -1);
}

TensorView rows_of(const Tensor& tensor) {
  if (tensor.empty()) return {};
  require_dense_rows(tensor);
  const TensorView rows = view_of(tensor);
  if (tensor.on_cpu()) return rows;
  if ((rows.page_stride | rows.token_stride | rows.head_stride) % kHeadDimStep != 0) {
    reject(tensor, "have strides that are multiples of ", kHeadDimStep, " elements on a GPU");
  }
  const int alignment = kHeadDimStep * tensor.view.dtype.bits / 8;
  if (reinterpret_cast<uintptr_t>(rows.data) % alignment != 0) {
    reject(tensor, "start at a multiple of ", alignment, " bytes on a GPU, not at ", rows.data);
  }
  return rows;
}

HeadScalars descale_of(const Tensor& descale, const Tensor& operand, const AttentionArguments& a,
                       const AttentionParams& p) {
  if (is_quantised(operand) && !descale && !a.descales_are_optional) {
    fail(descale.name, " must be a tensor when ", operand.name,
         operand.view.dtype.code > kDLUInt ? " is FP8 (" : " is quantised (", operand,
         "); got None");
  }
  return scalars_of(descale, a.q, p.batch, p.kv_heads);
}

// A 3-D descale has a value for each token and head.
void check_cache_descale(const Tensor& descale, const Tensor& operand, const AttentionArguments& a,
                         AttentionParams& p, HeadScalars& by_sequence, TokenScalars& by_token) {
  if (!descale || descale.dims() != 3) {
    by_sequence = descale_of(descale, operand, a, p);
    return;
  }
  if (a.q_v || a.indices || p.nvfp4) {
    reject(descale, "not have a scale for each token ",
           p.nvfp4     ? "of an NVFP4 cache"
           : a.indices ? "in sparse attention"
                       : "with q_v");
  }
  by_token =
      token_scalars_of(descale, a.q, a.k.dims() == 4 ? a.k.size(0) : 1, p.page_size, p.kv_heads);
  p.value_form = ValueForm::kApart;  // even a view of k has scales of its own
}

void require_output_shape(const Tensor& tensor, const AttentionParams& p) {
  if (tensor.dims() != 3 || tensor.size(0) != p.total_q || tensor.size(1) != p.heads ||
      tensor.size(2) != p.head_dim_v) {
    reject(tensor, "have shape [", p.total_q, ", ", p.heads, ", ", p.head_dim_v, "]");
  }
}

void check_operands(const AttentionArguments& a, AttentionParams& p) {
  if (a.q.dims() != 3) reject(a.q, "have shape [tokens, heads, head dim]");
  if (a.k.dims() != 3 && a.k.dims() != 4) {
    reject(a.k,
           "have shape [tokens, KV heads, head dim] or [pages, page size, KV heads, head dim]");
  }
  require_same_device(a.k, a.q);
  require_same_device(a.v, a.q);
  if (!(a.v.view.dtype == a.k.view.dtype))
    reject<TypeError>(a.v, "have the dtype of k (", a.k, ")");
  if (a.v.dims() != a.k.dims() ||
      !std::equal(a.k.view.shape, a.k.view.shape + a.k.dims() - 1, a.v.view.shape)) {
    reject(a.v, "have the shape of k (", a.k, ") in all but the head dim");
  }

  p.total_q = checked_size(a.q, 0);
  p.heads = checked_size(a.q, 1);
  p.head_dim_qk = checked_head_dim(a.q);
  p.nvfp4 = holds_nvfp4(a);
  p.head_dim_v = holds_descales(a) ? kLatentDims
                 : p.nvfp4         ? nvfp4_head_dim(a.v)
                                   : checked_head_dim(a.v);
  p.pages = a.k.dims() == 4 ? checked_size(a.k, 0) : 1;
  p.page_size = checked_size(a.k, -3);
  p.kv_heads = checked_size(a.k, -2);
  if (p.heads == 0) reject(a.q, "have at least one head");
  if (!holds_descales(a) && !p.nvfp4 && a.k.size(-1) != p.head_dim_qk) {
    reject(a.k, "have the head dim of q, ", p.head_dim_qk);
  }
  if (p.kv_heads == 0 || p.heads % p.kv_heads != 0) {
    reject(a.k, "have a number of heads that divides the ", p.heads, " heads of q");
  }
  p.q = rows_of(a.q);
  p.k = p.nvfp4 ? nvfp4_view(a.k) : rows_of(a.k);
  p.v = p.nvfp4 ? nvfp4_view(a.v) : rows_of(a.v);
  if (p.nvfp4) require_whole_nvfp4_pages(a.k, a.v);
}

bool same_rows(const TensorView& a, const TensorView& b) {
  return a.data == b.data && a.page_stride == b.page_stride && a.token_stride == b.token_stride &&
         a.head_stride == b.head_stride;
}

void check_value_form(const AttentionArguments& a, AttentionParams& p) {
  if (!a.q_v) {
    const bool leads_keys = !p.nvfp4 && same_rows(p.v, p.k) && p.head_dim_v <= p.head_dim_qk;
    p.value_form = leads_keys ? ValueForm::kInKeys : ValueForm::kApart;
    return;
  }
  if (p.nvfp4) reject(a.q_v, "be None over an NVFP4 cache");
  require_same_device(a.q_v, a.q);
  if (!(a.q_v.view.dtype == a.q.view.dtype)) {
    reject<TypeError>(a.q_v, "have the dtype of q (", a.q, ")");
  }
  require_output_shape(a.q_v, p);
  p.q_v = rows_of(a.q_v);
  p.value_form = ValueForm::kScored;
}

void check_rows_with_descales(const AttentionArguments& a, const AttentionParams& p, int q_dims) {
  const int64_t bytes = a.k.size(-1);
  if (!(a.q.view.dtype == DLDataType{kDLBfloat, 16, 1})) {
    reject<TypeError>(a.q, "be torch.bfloat16 over cache rows of ", bytes, " bytes");
  }
  if (p.head_dim_qk != q_dims) {
    reject(a.q, "have head dim ", q_dims, " over cache rows of ", bytes, " bytes");
  }
  if (a.v.size(-1) != bytes || !same_rows(p.v, p.k)) {
    reject(a.v, "be k itself when that has rows of ", bytes, " bytes");
  }
  for (const Tensor* descale : {&a.k_descale, &a.v_descale}) {
    if (*descale) reject(*descale, "be None, as rows of ", bytes, " bytes hold their descales");
  }
}

void require_aligned_rows(const Tensor& k, const TensorView& rows, int alignment) {
  const int64_t strides = rows.page_stride | rows.token_stride | rows.head_stride;
  if ((reinterpret_cast<uintptr_t>(rows.data) | strides) % alignment != 0) {
    reject(k, "have rows that start at multiples of ", alignment, " bytes");
  }
}

// The whole row is both the key and the value.
void check_square_rows(const AttentionArguments& a, AttentionParams& p, const RowLayout& layout) {
  if (a.q_v) reject(a.q_v, "be None over cache rows of ", layout.slot_bytes(), " bytes");
  check_rows_with_descales(a, p, layout.dims());
  require_aligned_rows(a.k, p.k, 8);
}

// Leaves the call in the q_v form, whichever it came in.
void check_latent_rows(const AttentionArguments& a, AttentionParams& p, const RowLayout& layout) {
  check_rows_with_descales(a, p, a.q_v ? layout.rope_dims : layout.dims());
  require_aligned_rows(a.k, p.k, 16);
  if (!a.q_v) {
    p.q_v = p.q;
    p.q = from_column<BF16>(p.q, kLatentDims);
    p.head_dim_qk = layout.rope_dims;
  }
  p.k = from_column<char>(p.k, layout.rope_at());
  p.value_form = ValueForm::kScored;
}

void check_row_format(const AttentionArguments& a, AttentionParams& p) {
  p.rows = row_format(a);
  const RowLayout layout = layout_of(p.rows);
  if (layout.descales_apart && (a.k.dims() != 4 || p.kv_heads != 1)) {
    reject(a.k, "have shape [pages, page size, 1, ", layout.slot_bytes(), "]");
  }
  (layout.dims() == kLatentDims ? check_square_rows : check_latent_rows)(a, p, layout);
  if (!layout.descales_apart) return;
  if (p.page_size > 1 && p.pages && p.k.token_stride != layout.slot_bytes()) {
    reject(a.k, "be contiguous within each page");
  }
  require_whole_pages(a.k);
  p.k.token_stride = p.v.token_stride = layout.row_bytes();
}

void check_indices(const AttentionArguments& a, AttentionParams& p) {
  if (is_quantised(a.q)) reject<TypeError>(a.q, "be fp16, bf16 or fp32 in sparse attention");
  const bool by_head =
      a.indices.dims() == 3 && (a.indices.size(1) == p.kv_heads || a.indices.size(1) == 1);
  if (!(by_head || a.indices.dims() == 2) || a.indices.size(0) != p.total_q) {
    reject(a.indices, "have shape [", p.total_q, ", keys for each token] or [", p.total_q, ", ",
           p.kv_heads, ", keys for each token and KV head]");
  }
  static constexpr int32_t kNoIndices = -1;  // an empty tensor's null would mean a dense call
  const int32_t* data = indices_of(a.indices, a.q);
  p.indices = {a.indices.empty() ? &kNoIndices : data, a.indices.stride(0),
               by_head ? a.indices.stride(1) : 0, checked_size(a.indices, -1)};
}

// The indices are slots of the cache, and the call is one sequence.
void check_slot_layout(const AttentionArguments& a, AttentionParams& p) {
  for (const Tensor* layout : {&a.cu_seqlens_k, &a.seqused_k, &a.block_table}) {
    if (*layout) fail(layout->name, " must come with cu_seqlens_q; got None for that");
  }
  if (int64_t{p.pages} * p.page_size >= kUnbounded)
    reject(a.k, "have under ", kUnbounded, " slots");
  p.batch = 1;
}

void check_block_table(const AttentionArguments& a, AttentionParams& p) {
  if (a.block_table.dims() != 2 || a.block_table.size(0) != p.batch) {
    reject(a.block_table, "have shape [", p.batch, ", pages for each sequence]");
  }
  if (p.page_size == 0) reject(a.k, "have a page size of at least 1");
  p.block_table = indices_of(a.block_table, a.q);
  p.table_stride = a.block_table.stride(0);
  p.table_width = checked_size(a.block_table, 1);
  // An empty table has a null pointer, which kernels would take for the padded layout.
  if (p.table_width == 0) p.pages = 0;
}

void check_layout(const AttentionArguments& a, AttentionParams& p) {
  if (!a.cu_seqlens_q && a.indices) return check_slot_layout(a, p);
  if (!a.cu_seqlens_q) fail<TypeError>("cu_seqlens_q must be a torch.Tensor; got NoneType");
  if (a.cu_seqlens_q.dims() != 1 || a.cu_seqlens_q.empty()) {
    reject(a.cu_seqlens_q, "have shape [batch + 1]");
  }
  p.cu_seqlens_q = indices_of(a.cu_seqlens_q, a.q);
  p.batch = checked_size(a.cu_seqlens_q, 0) - 1;

  if (!a.cu_seqlens_k == !a.seqused_k) {
    fail("exactly one of cu_seqlens_k and seqused_k must be given; got ",
         a.seqused_k ? "both" : "neither");
  }
  if (a.cu_seqlens_k) {
    if (a.block_table) fail("block_table must come with seqused_k; got cu_seqlens_k");
    if (a.k.dims() != 3) reject(a.k, "have shape [tokens, KV heads, head dim] with cu_seqlens_k");
    if (a.cu_seqlens_k.dims() != 1 || a.cu_seqlens_k.size(0) != p.batch + 1) {
      reject(a.cu_seqlens_k, "have shape [", p.batch + 1, "], as cu_seqlens_q has");
    }
    p.cu_seqlens_k = indices_of(a.cu_seqlens_k, a.q);
    return;
  }

  if (a.seqused_k.dims() != 1 || a.seqused_k.size(0) != p.batch) {
    reject(a.seqused_k, "have shape [", p.batch, "], one length for each sequence");
  }
  p.seqused_k = indices_of(a.seqused_k, a.q);
  if (a.k.dims() != 4) {
    reject(a.k, "have shape [pages, page size, KV heads, head dim] with seqused_k",
           a.block_table ? " and block_table" : "");
  }
  if (a.block_table) {
    check_block_table(a, p);
  } else if (p.pages != p.batch) {
    reject(a.k, "have shape [", p.batch,
           ", capacity, KV heads, head dim] when block_table is None");
  }
}

int window_side(int64_t keys) {
  return keys < 0 || keys > kUnbounded ? kUnbounded : static_cast<int>(keys);
}

void check_options(const AttentionArguments& a, AttentionParams& p) {
  p.softmax_scale = static_cast<float>(a.softmax_scale.value_or(1 / std::sqrt(p.score_dims())));
  if (!std::isfinite(p.softmax_scale)) fail("softmax_scale must be finite; got ", *a.softmax_scale);
  p.softcap = static_cast<float>(a.softcap.value_or(0));
  if (!std::isfinite(p.softcap) || p.softcap < 0) {
    fail("softcap must be finite and positive, or 0 for none; got ", *a.softcap);
  }
  if (a.window_size.left < -1 || a.window_size.right < -1) {
    fail("window_size must hold two counts of keys, or -1 for no bound; got (", a.window_size.left,
         ", ", a.window_size.right, ")");
  }
  p.window_left = window_side(a.window_size.left);
  p.window_right = a.causal && !a.dynamic_causal ? 0 : window_side(a.window_size.right);
  if (a.num_splits < 0) fail("num_splits must be positive, or 0 for automatic; got ", a.num_splits);
  // No GPU has use for more, and kernels may multiply it by a size.
  p.num_splits = static_cast<int>(std::min<int64_t>(a.num_splits, 256));
  p.lse_base2 = a.lse_base;

  p.q_descale = descale_of(a.q_descale, a.q, a, p);
  if (!holds_descales(a)) {
    check_cache_descale(a.k_descale, a.k, a, p, p.k_descale, p.k_scales);
    check_cache_descale(a.v_descale, a.v, a, p, p.v_descale, p.v_scales);
  }
  for (const Tensor* per_head : {&a.alibi_slopes, &a.s_aux}) {
    if (*per_head && (per_head->dims() == 0 || per_head->size(-1) != p.heads)) {
      reject(*per_head, "have shape [", p.heads, "] or [", p.batch, ", ", p.heads, "]");
    }
  }
  p.alibi_slopes = scalars_of(a.alibi_slopes, a.q, p.batch, p.heads);
  p.sinks = scalars_of(a.s_aux, a.q, p.batch, p.heads);
}

}  // namespace

AttentionParams check_inputs(const AttentionArguments& arguments) {
  AttentionParams p{};
  check_operands(arguments, p);
  check_value_form(arguments, p);
  if (arguments.indices) check_indices(arguments, p);
  if (holds_descales(arguments)) check_row_format(arguments, p);
  check_layout(arguments, p);
  const int64_t slots = p.pages ? int64_t{p.page_size} * (p.block_table ? p.table_width : 1) : 0;
  p.key_capacity = std::min<int64_t>(slots, kUnbounded - 1);
  check_options(arguments, p);
  check_masks(arguments, p);
  take_plan(arguments, p);
  if (checks_metadata(arguments.q)) check_metadata(arguments, p);
  return p;
}

TensorView check_output(const AttentionArguments& a, const AttentionParams& p) {
  const Tensor& out = a.out;
  require_same_device(out, a.q);
  require_output_shape(out, p);
  const TensorView rows = rows_of(out);
  require_separate_rows(out);
  if (overlap(out, a.q) || overlap(out, a.k) || overlap(out, a.v)) {
    reject(out, "not share memory with q, k or v");
  }
  require_apart(out, a.q_v);
  require_apart(out, a.attn_mask);
  return rows;
}

}  // namespace kernelcut
