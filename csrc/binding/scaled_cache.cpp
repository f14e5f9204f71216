// The writes to, and the gathers from, the FP8 caches that hold their own descales.
#include <cstddef>

#include "binding/element_rows.h"
#include "binding/slot_mapping.h"
#include "common/latent.h"
#include "common/scaled_cache_token.h"
#include "scaled_cache_gather_call.h"
#include "scaled_cache_write_call.h"

namespace kernelcut::scaled_cache {
namespace {

enum Layout { kScaledRows, kExponentRows, kIndexerPages };

// What the public function of each layout calls its arguments.
struct Names {
  const char *values, *written_cache, *read_cache, *out, *starts_or_lengths;
};

const Names& names_of(int64_t layout) {
  static constexpr Names kNames[] = {
      {"kv_c", "kv_cache", "src_cache", "dst", "workspace_starts"},
      {"k", "k_cache", "k_cache", "out", "seq_lens"},
      {"k", "kv_cache", "kv_cache", "dst_k", "cu_seq_lens"},
  };
  if (layout > kIndexerPages) fail("there is no layout ", layout);
  return kNames[layout];
}

void require_words(const Tensor& tensor) {
  require_dense_rows(tensor);
  uintptr_t bits = reinterpret_cast<uintptr_t>(tensor.data());
  for (int dim = 0; dim < tensor.dims() - 1; ++dim) {
    bits |= tensor.stride(dim) * (tensor.view.dtype.bits / 8);
  }
  if (bits % 4 && !tensor.empty())
    reject(tensor, "have its start and strides at multiples of 4 bytes");
}

void require_bytes(const Tensor& tensor) {
  if (!is_quantised(tensor)) reject<TypeError>(tensor, "be torch.uint8 or torch.float8_e4m3fn");
  require_words(tensor);
}

// Takes [pages, page size, bytes] or [pages, page size, 1, bytes], and with a `page_size`, also
// [pages, bytes of a page or more].
ScaledPages pages_of(const Tensor& cache, int64_t slot_bytes, int64_t page_size) {
  require_bytes(cache);
  const bool has_slots = cache.dims() == 3 || (cache.dims() == 4 && cache.size(2) == 1);
  const bool is_flat = cache.dims() == 2 && page_size && cache.size(1) / slot_bytes >= page_size;
  if (!is_flat) {
    if (!has_slots || cache.size(-1) != slot_bytes || cache.size(1) == 0) {
      reject(cache, "have shape [pages, page size, ", slot_bytes, "]");
    }
    if (page_size && page_size != cache.size(1)) {
      fail("block_size must be the page size of ", cache.name, " (", cache, "); got ", page_size);
    }
    page_size = cache.size(1);
  }
  if (page_size >= kUnbounded || checked_size(cache, 0) * page_size >= kUnbounded) {
    reject(cache, "have under ", kUnbounded, " slots");
  }
  ScaledPages pages{static_cast<char*>(cache.data()), cache.stride(0)};
  pages.row_stride = is_flat || page_size == 1 || cache.empty() ? slot_bytes : cache.stride(1);
  pages.pages = cache.size(0), pages.page_size = page_size;
  return pages;
}

// For the layouts whose descales follow a page's rows.
void split_pages(const Tensor& cache, ScaledPages& pages, int row_bytes) {
  if (cache.dims() > 2 && pages.row_stride != cache.size(-1)) {
    reject(cache, "be contiguous within each page");
  }
  pages.descale_stride = pages.row_stride - row_bytes;
  pages.descales_at = int64_t{pages.page_size} * row_bytes;
  pages.row_stride = row_bytes;
}

ScaledPages latent_pages(const Tensor& cache, int64_t layout, int64_t block_size) {
  const bool exponents = layout == kExponentRows;
  if (exponents && block_size == 0) fail("block_size must be at least 1; got 0");
  ScaledPages pages =
      pages_of(cache, exponents ? kExponentSlotBytes : sizeof(ScaledRow), block_size);
  pages.rope_dims = kRopeDims, pages.exponents = exponents;
  if (exponents) {
    split_pages(cache, pages, sizeof(ExponentRow));
    pages.fp8_dims = pages.rope_at = ExponentRow::kFp8Dims;
    pages.group_dims = ExponentRow::kGroupDims;
  } else {
    pages.descales_at = offsetof(ScaledRow, descales), pages.descale_stride = pages.row_stride;
    pages.fp8_dims = kLatentDims, pages.rope_at = offsetof(ScaledRow, rope);
    pages.group_dims = ScaledRow::kGroupDims;
  }
  return pages;
}

bool is_group_size(int64_t group, int dims) {
  return (group == 32 || group == 64 || group == 128) && dims > 0 && dims % group == 0;
}

ScaledPages indexer_pages(const Tensor& cache, int dims, int group) {
  ScaledPages pages = pages_of(cache, dims + dims / group * sizeof(float), 0);
  split_pages(cache, pages, dims);
  pages.fp8_dims = dims, pages.group_dims = group;
  return pages;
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
  return {rows.data(), 0, rows.stride(0), 0};
}

py::object run(py::handle router, const Tensor& cache, CacheParams request,
               const ScaledCacheParams& p) {
  const auto* kernel = route<CacheTable>(router, cache, {CacheTable::Op::kCache});
  if (!kernel) return use_reference();
  request.scaled = &p;
  {
    Launches launches(cache);
    if (p.tokens && p.cache.pages) launches.run(*kernel, request);
  }
  return py::none();
}

py::object write(py::handle router, py::handle arguments) {
  ScaledCacheWriteArguments a(arguments);
  a.values.name = a.rope ? "kv_c" : names_of(a.layout).values, a.rope.name = "k_pe";
  a.cache.name = a.rope ? "kv_cache" : names_of(a.layout).written_cache;
  if (a.values.dims() < 2) reject(a.values, "have shape [tokens, dims]");
  if (is_quantised(a.values)) reject<TypeError>(a.values, "be fp16, bf16 or fp32");
  require_same_device(a.cache, a.values);

  ScaledCacheParams p{};
  if (a.layout == kIndexerPages) {
    const int dims = checked_size(a.values, -1),
              group = std::min<int64_t>(a.quant_block_size, dims);
    if (!is_group_size(group, dims)) {
      fail("quant_block_size must be 32, 64 or 128, and divide the ", dims, " dims of k; got ",
           a.quant_block_size);
    }
    p.cache = indexer_pages(a.cache, dims, group);
  } else {
    p.cache = latent_pages(a.cache, a.layout, a.block_size);
  }
  ScaledWrite& write = p.write;
  write.type = element_type(a.values);
  write.values = source_rows(a.values, a.values, a.rope ? p.cache.fp8_dims : p.cache.dims());
  write.rope = a.rope ? source_rows(a.rope, a.values, p.cache.rope_dims)
                      : from_column<char>(write.values, p.cache.fp8_dims * bytes_of(write.type));
  write.least_maximum = (a.layout == kScaledRows ? kLargestE4M3 : 1.0f) * 1e-4f;
  write.powers_of_two = a.powers_of_two || a.layout != kIndexerPages;
  require_separate_rows(a.cache);
  for (const Tensor* read : {&a.values, &a.rope, &a.slot_mapping}) require_apart(a.cache, *read);

  CacheParams request{};
  request.pages = p.cache.pages, request.page_size = p.cache.page_size;
  check_slot_mapping(a.slot_mapping, a.values, request);
  if (checks_metadata(a.cache)) check_slots_exist(a.slot_mapping, a.cache, request);
  p.tokens = request.tokens;
  return run(router, a.cache, request, p);
}

const int32_t* ints_of(const Tensor& tensor) {
  if (!(tensor.view.dtype == DLDataType{kDLInt, 32, 1}))
    reject<TypeError>(tensor, "be torch.int32");
  return static_cast<const int32_t*>(tensor.data());
}

StridedInts by_sequence(const Tensor& tensor, int count) {
  if (!tensor) return {};
  if (tensor.dims() != 1 || tensor.size(0) < count) reject(tensor, "have shape [", count, "]");
  return {ints_of(tensor), tensor.stride(0)};
}

void read_sequences(const ScaledCacheGatherArguments& a, ScaledGather& g) {
  const Tensor& table = a.block_table;
  if (table.dims() != 2 || table.size(0) < g.batch) {
    reject(table, "have shape [", g.batch, ", pages of a sequence]");
  }
  require_dense_rows(table);
  g.block_table = ints_of(table);
  g.table_stride = table.stride(0), g.table_width = checked_size(table, 1);
  (a.layout == kExponentRows ? g.lengths : g.offsets) =
      by_sequence(a.starts_or_lengths, g.batch + g.has_last_offset);
  g.first_keys = by_sequence(a.seq_starts, g.batch);
  g.counts = by_sequence(a.gather_lens, g.batch);
}

// Reads the tensors, where checks_metadata() allows it.
void check_keys_exist(ScaledCacheGatherArguments a, ScaledCacheParams p) {
  HostCopies on_host;
  for (Tensor* each : {&a.block_table, &a.starts_or_lengths, &a.seq_starts, &a.gather_lens}) {
    if (*each) *each = on_host(*each);
  }
  ScaledGather& g = p.gather;
  read_sequences(a, g);
  for (int i = 0; i < g.batch + g.has_last_offset; ++i) {
    const int asked = g.offsets.data ? g.offsets.at(i) : g.counts.at(i, g.lengths.at(i));
    const int least = i ? g.offsets.at(i - 1) : 0;
    if (asked < least || asked > g.width) {
      fail(g.counts.data ? a.gather_lens.name : a.starts_or_lengths.name, " must be from ", least,
           " to the ", g.width, " rows that ", a.out.name, " has room for; got ", asked, " at ", i);
    }
  }
  for (int row = 0; row < p.tokens; ++row) {
    const GatheredKey key = gathered_key(g, row);
    if (key.sequence < 0 || gathered_place(p, key).page >= 0) continue;
    const int64_t entry = key.position / p.cache.page_size;
    if (key.position < 0 || entry >= g.table_width) {
      fail("block_table must reach each key that is gathered; got ", g.table_width,
           " pages for key ", key.position, " of sequence ", key.sequence);
    }
    fail("block_table must hold pages below ", p.cache.pages, "; got ",
         g.block_table[key.sequence * g.table_stride + entry], " at [", key.sequence, ", ", entry,
         "]");
  }
}

void read_indexer_results(const ScaledCacheGatherArguments& a, ScaledCacheParams& p) {
  require_bytes(a.out);
  const int dims = checked_size(a.out, -1);
  const int64_t groups = a.cache.dims() ? (a.cache.size(-1) - dims) / int{sizeof(float)} : 0;
  if (groups < 1 || !is_group_size(dims / groups, dims)) {
    reject(a.cache, "have shape [pages, page size, ", dims + 4, "] beside dst_k (", a.out, ")");
  }
  p.cache = indexer_pages(a.cache, dims, dims / groups);

  const Tensor& scales = a.dst_scale;
  require_given(scales);
  const int bytes = scales.view.dtype.bits / 8;
  if (bytes != 1 && element_type(scales) != DType::kFP32) {
    reject<TypeError>(scales, "be torch.uint8 or torch.float32");
  }
  const bool has_rows =
      (scales.dims() == 1 || scales.dims() == 2) && scales.size(0) == a.out.size(0);
  if (!has_rows || (scales.dims() == 2 ? scales.size(1) : 1) * bytes != 4 * groups) {
    reject(scales, "have shape [", a.out.size(0), ", ", 4 * groups / bytes, "]");
  }
  if (scales.dims() == 2) require_words(scales);
  require_separate_rows(scales);
  p.gather.descales = {scales.data(), 0, scales.stride(0) * bytes, 0};
}

py::object gather(py::handle router, py::handle arguments) {
  ScaledCacheGatherArguments a(arguments);
  const Names& names = names_of(a.layout);
  a.cache.name = names.read_cache, a.out.name = names.out;
  a.starts_or_lengths.name = names.starts_or_lengths;
  const bool by_sequence = a.layout == kExponentRows;
  if (a.out.dims() != 2 + by_sequence) {
    reject(a.out, "have shape [", by_sequence ? "sequences, " : "", "tokens, dims]");
  }
  ScaledCacheParams p{};
  ScaledGather& g = p.gather;
  p.gathers = true;
  if (a.layout == kIndexerPages) {
    read_indexer_results(a, p);
  } else {
    p.cache = latent_pages(a.cache, a.layout, a.block_size);
    if (element_type(a.out) != DType::kBF16) reject<TypeError>(a.out, "be torch.bfloat16");
    if (a.out.size(-1) != p.cache.dims()) reject(a.out, "have ", p.cache.dims(), " dims");
    require_words(a.out);
  }
  require_separate_rows(a.out);
  for (const Tensor* each : {&a.cache, &a.dst_scale, &a.block_table, &a.starts_or_lengths,
                             &a.seq_starts, &a.gather_lens}) {
    if (*each) require_same_device(*each, a.out);
    require_apart(a.out, *each);
  }
  require_apart(a.dst_scale, a.cache);

  const int bytes = a.out.view.dtype.bits / 8, rows = checked_size(a.out, -2);
  if (a.offset > rows) fail("offset must be at most the ", rows, " rows of out; got ", a.offset);
  g.out = {static_cast<char*>(a.out.data()) + a.offset * a.out.stride(-2) * bytes,
           by_sequence ? a.out.stride(0) * bytes : 0, a.out.stride(-2) * bytes, 0};
  g.width = rows - a.offset;
  g.has_last_offset = a.layout == kIndexerPages;
  const Tensor& counted = a.starts_or_lengths;
  if (counted.dims() != 1) reject(counted, "have one dimension");
  g.batch = a.layout == kScaledRows ? std::min<int64_t>(a.batch_size, kUnbounded)
                                    : std::max(checked_size(counted, 0) - g.has_last_offset, 0);
  if (by_sequence && (a.out.size(0) < g.batch || int64_t{g.batch} * g.width >= kUnbounded)) {
    reject(a.out, "have ", g.batch, " sequences, and under ", kUnbounded, " rows in all");
  }
  p.tokens = by_sequence ? g.batch * g.width : g.batch ? g.width : 0;
  read_sequences(a, g);
  if (checks_metadata(a.cache)) check_keys_exist(a, p);
  return run(router, a.cache, {}, p);
}

const Export exports[] = {
    {"scaled_cache_write", write},
    {"scaled_cache_gather", gather},
};

}  // namespace
}  // namespace kernelcut::scaled_cache
