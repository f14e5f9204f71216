// The writes to the FP8 caches that hold their own descales.
#include "binding/cache_op.h"
#include "binding/scaled_pages.h"
#include "binding/slot_mapping.h"
#include "concat_rows_call.h"
#include "insert_index_keys_call.h"
#include "insert_rows_call.h"

namespace kernelcut::scaled_write {
namespace {

// vLLM's default.
constexpr int kUsualBlockSize = 64;

void require_values(const Tensor& values) {
  if (values.dims() < 2) reject(values, "have shape [tokens, dims]");
  if (is_quantised(values)) reject<TypeError>(values, "be fp16, bf16 or fp32");
}

// Takes [tokens, dims], or [tokens, 1, dims].
TensorView source_rows(const Tensor& rows, const Tensor& values, int dims) {
  const bool has_rows = rows.dims() == 2 || (rows.dims() == 3 && rows.size(1) == 1);
  if (!has_rows || rows.size(0) != values.size(0) || rows.size(-1) != dims) {
    reject(rows, "have shape [", values.size(0), ", ", dims, "]");
  }
  require_same_dtype(rows, values);
  require_same_device(rows, values);
  require_dense_rows(rows);
  return {dims ? rows.data() : nullptr, 0, rows.stride(0), 0};
}

// Without `rope`, any such dims follow the others in `values`.
py::object write(py::handle router, const Tensor& values, const Tensor& rope, const Tensor& cache,
                 const ScaledPages& pages, const Tensor& slots, bool powers_of_two = true) {
  const RowLayout& layout = pages.layout;
  require_same_device(cache, values);
  ScaledWriteParams p{};
  p.cache = pages, p.pages = pages.pages, p.page_size = pages.page_size;
  p.type = element_type(values), p.powers_of_two = powers_of_two;
  p.values = source_rows(values, values, rope ? layout.fp8_dims : layout.dims());
  p.rope = rope ? source_rows(rope, values, rope.dims() && !rope.size(-1) ? 0 : layout.rope_dims)
                : from_column<char>(p.values, layout.fp8_dims * bytes_of(p.type));
  require_separate_rows(cache);
  for (const Tensor* read : {&values, &rope, &slots}) require_apart(cache, *read);
  check_slot_mapping(slots, values, p);
  if (checks_metadata(cache)) check_slots_exist(slots, cache, p);
  if (layout.descales_apart) note_written_pages(cache);
  return run_cache_op(router, cache, &p, p.tokens && p.pages);
}

py::object concat_rows(py::handle router, py::handle arguments) {
  const ConcatRowsArguments a(arguments);
  require_values(a.kv_c);
  const ScaledPages pages = scaled_pages(a.kv_cache, layout_with_rope_in(a.kv_cache));
  return write(router, a.kv_c, a.k_pe, a.kv_cache, pages, a.slot_mapping);
}

py::object insert_rows(py::handle router, py::handle arguments) {
  InsertRowsArguments a(arguments);
  require_values(a.k);
  const RowLayout layout = a.bytes_per_token ? layout_of(format_of_slots(*a.bytes_per_token))
                                             : layout_in(a.k_cache, RowFormat::kExponent);
  if (!layout.fp8_dims) {
    fail("bytes_per_token must be that of a known row, such as 584 or 528; got ",
         *a.bytes_per_token);
  }
  // Flat pages do not say how many tokens they hold, and how much of them is padding.
  if (!a.block_size && a.k_cache.dims() == 2) {
    if (const int64_t room = a.k_cache.size(1) / layout.slot_bytes(); room != kUsualBlockSize) {
      fail("block_size must be given, since the pages of k_cache (", a.k_cache, ") have room for ",
           room, " tokens of ", layout.slot_bytes(), " bytes, and not the usual ", kUsualBlockSize);
    }
    a.block_size = kUsualBlockSize;
  }
  const ScaledPages pages = scaled_pages(a.k_cache, layout, a.block_size);
  return write(router, a.k, {}, a.k_cache, pages, a.slot_mapping);
}

py::object insert_index_keys(py::handle router, py::handle arguments) {
  const InsertIndexKeysArguments a(arguments);
  require_values(a.k);
  const int dims = checked_size(a.k, -1);
  const auto layout = index_keys_of(dims, std::min<int64_t>(a.quant_block_size, dims));
  if (!layout) {
    fail("quant_block_size must be 32, 64 or 128, and divide the ", dims, " dims of k; got ",
         a.quant_block_size);
  }
  const ScaledPages pages = scaled_pages(a.kv_cache, *layout);
  return write(router, a.k, {}, a.kv_cache, pages, a.slot_mapping, a.powers_of_two);
}

const Export exports[] = {
    {"concat_rows", concat_rows},
    {"insert_rows", insert_rows},
    {"insert_index_keys", insert_index_keys},
};

}  // namespace
}  // namespace kernelcut::scaled_write
