#include "binding/indexer_arguments.h"

#include <algorithm>

#include "binding/dispatch.h"
#include "binding/views.h"
#include "binding/whole_pages.h"

namespace kernelcut::indexer {
namespace {

struct DType {
  DLDataType code;
  const char* name;
};

constexpr DType kE4M3{{kDLFloat8_e4m3fn, 8, 1}, "torch.float8_e4m3fn"};
constexpr DType kFloat{{kDLFloat, 32, 1}, "torch.float32"};
constexpr DType kIndex{{kDLInt, 32, 1}, "torch.int32"};
constexpr DType kByte{{kDLUInt, 8, 1}, "torch.uint8"};

template <class T>
T* data_of(const Tensor& tensor, DType type, const Tensor& leader) {
  if (!(tensor.view.dtype == type.code)) reject<TypeError>(tensor, "be ", type.name);
  require_same_device(tensor, leader);
  return static_cast<T*>(tensor.data());
}

// A GPU copies several bytes at a time, from wherever the first `dims` indices lead.
void require_aligned(const Tensor& bytes, int dims, int alignment = 16) {
  if (bytes.on_cpu() || bytes.empty()) return;
  uintptr_t bits = reinterpret_cast<uintptr_t>(bytes.data());
  for (int dim = 0; dim < dims; ++dim) bits |= bytes.stride(dim);
  if (bits % alignment) {
    reject(bytes, "have its start and strides at multiples of ", alignment, " bytes on a GPU");
  }
}

// A padded slot of a graph has no keys, from which engines still take off its drafts. So a slightly
// negative length is an empty row.
constexpr int kLeastLength = -256;

bool covers(int64_t size, int64_t needed, Extent extent) {
  return extent == Extent::kExact ? size == needed : size >= needed;
}

const int32_t* host_data(HostCopies& copies, const Tensor& tensor, int64_t& first_stride,
                         int64_t* second_stride = nullptr) {
  const Tensor copy = copies(tensor);
  first_stride = copy.stride(0);
  if (second_stride && copy.dims() == 2) *second_stride = copy.stride(1);
  return static_cast<const int32_t*>(copy.data());
}

IndexerRows with_host_lengths(IndexerRows rows, HostCopies& copies, const Tensor& lengths) {
  rows.ends = host_data(copies, lengths, rows.end_sequence_stride, &rows.end_row_stride);
  return rows;
}

}  // namespace

IndexerQueries queries_of(const Tensor& q, const Tensor& weights, bool paged) {
  const E4M3* data = data_of<const E4M3>(q, kE4M3, q);
  if (q.dims() != 3 + paged) {
    reject(q, "have shape [", paged ? "batch, next_n" : "rows", ", heads, head dim]");
  }
  if (paged && q.size(1) == 0) reject(q, "have a next_n of at least 1");
  const int heads = checked_size(q, -2);
  if (heads < 1 || heads > kMaxIndexHeads) reject(q, "have 1 to ", kMaxIndexHeads, " heads");
  require_dense_rows(q);
  require_aligned(q, q.dims() - 1);

  const float* weight_data = data_of<const float>(weights, kFloat, q);
  const int64_t rows = int64_t{checked_size(q, -3)} * (paged ? checked_size(q, 0) : 1);
  if (weights.dims() != 2 || checked_size(weights, 0) != rows || weights.size(1) != heads) {
    reject(weights, "have shape [", rows, ", ", heads, "]");
  }
  return {data,        paged ? q.stride(0) : 0, q.stride(-3),      q.stride(-2),
          weight_data, weights.stride(0),       weights.stride(1), heads};
}

IndexerKeys contiguous_keys(const Tensor& q, const Tensor& k, const Tensor& scale) {
  IndexerKeys keys{data_of<const E4M3>(k, kE4M3, q), data_of<const char>(scale, kFloat, q)};
  if (k.dims() != 2 || k.size(1) != q.size(-1)) reject(k, "have shape [keys, ", q.size(-1), "]");
  require_dense_rows(k);
  require_aligned(k, 1);
  const bool is_column = scale.dims() == 1 || (scale.dims() == 2 && scale.size(1) == 1);
  if (!is_column || scale.size(0) != k.size(0)) reject(scale, "have shape [", k.size(0), "]");
  keys.key_stride = k.stride(0);
  keys.scale_stride = scale.stride(0) * sizeof(float);
  keys.pages = 1;
  keys.page_size = checked_size(k, 0);
  return keys;
}

IndexerKeys paged_keys(const Tensor& q, const Tensor& kv_cache, const Tensor& block_table) {
  IndexerKeys keys{data_of<const E4M3>(kv_cache, kByte, q)};
  const int64_t dim = q.size(-1), slot_bytes = dim + sizeof(float);
  const bool has_one_head = kv_cache.dims() == 3 || (kv_cache.dims() == 4 && kv_cache.size(2) == 1);
  if (!has_one_head || kv_cache.size(1) == 0 || kv_cache.size(-1) != slot_bytes) {
    reject(kv_cache, "have shape [pages, page size, 1, ", slot_bytes, "]");
  }
  keys.pages = checked_size(kv_cache, 0);
  keys.page_size = checked_size(kv_cache, 1);
  require_dense_rows(kv_cache);
  if (keys.pages && keys.page_size > 1 && kv_cache.stride(1) != slot_bytes) {
    reject(kv_cache, "be contiguous within each page");
  }
  require_whole_pages(kv_cache);
  require_aligned(kv_cache, 1, 4);
  keys.scales = reinterpret_cast<const char*>(keys.data) + keys.page_size * dim;
  keys.page_stride = kv_cache.stride(0);
  keys.key_stride = dim;
  keys.scale_stride = sizeof(float);

  keys.paged = true;
  keys.block_table = data_of<const int32_t>(block_table, kIndex, q);
  if (block_table.dims() != 2 || block_table.size(0) != q.size(0)) {
    reject(block_table, "have shape [", q.size(0), ", pages of a sequence]");
  }
  require_dense_rows(block_table);
  keys.table_stride = block_table.stride(0);
  return keys;
}

IndexerLogits given_logits(const Tensor& logits, int64_t rows, int64_t row_stride,
                           int64_t column_stride) {
  float* data = data_of<float>(logits, kFloat, logits);
  if (logits.dims() != 2 || checked_size(logits, 0) < rows) {
    reject(logits, "have shape [rows, keys], with at least num_rows = ", rows, " rows");
  }
  const int64_t strides[] = {row_stride, column_stride};
  for (int dim = 0; dim < 2; ++dim) {
    if (logits.size(dim) > 1 && !logits.empty() && strides[dim] != logits.stride(dim)) {
      fail("stride", dim, " must be that of logits (", logits, "); got ", strides[dim]);
    }
  }
  return {data, logits.stride(0), logits.stride(1), checked_size(logits, 1)};
}

int32_t* given_indices(const Tensor& indices, const Tensor& logits, int rows, int64_t top_k) {
  int32_t* data = data_of<int32_t>(indices, kIndex, logits);
  if (indices.dims() != 2 || indices.size(0) < rows || checked_size(indices, 1) != top_k) {
    reject(indices, "have shape [num_rows or more, topk_tokens], which is [", rows, ", ", top_k,
           "]");
  }
  require_dense_rows(indices);
  if (rows > 1 && indices.stride(0) < top_k) reject(indices, "have rows that do not overlap");
  return data;
}

IndexerRows with_ranges(IndexerRows rows, const Tensor& starts, const Tensor& ends,
                        const Tensor& leader, Extent extent) {
  const int count = rows.served.size();
  const auto by_row = [&](const Tensor& tensor) {
    require_given(tensor);
    const int32_t* data = data_of<const int32_t>(tensor, kIndex, leader);
    if (tensor.dims() != 1 || !covers(tensor.size(0), count, extent)) {
      reject(tensor, "have shape [", count, "]");
    }
    return data;
  };
  rows.starts = by_row(starts), rows.start_stride = starts.stride(0);
  rows.ends = by_row(ends), rows.end_row_stride = ends.stride(0);
  if (!checks_metadata(leader)) return rows;

  HostCopies copies;
  IndexerRows host = rows;
  host.starts = host_data(copies, starts, host.start_stride);
  host.ends = host_data(copies, ends, host.end_row_stride);
  for (int row = 0; row < count; ++row) {
    const Interval range = host.stated(row);
    const bool may_be_padding = range.end < 0 || extent == Extent::kAtLeast;
    const int64_t length = int64_t{range.end} - range.start;
    if (range.start < 0 || length < (may_be_padding ? kLeastLength : 0) || range.end > rows.keys) {
      fail(starts.name, " and ", ends.name, " must give ranges within the ", rows.keys,
           " keys; got [", range.start, ", ", range.end, ") for row ", row);
    }
    if (range.size() > rows.longest) {
      fail("max_seqlen_k must be at least the ", range.size(), " keys of row ", row, "; got ",
           rows.longest);
    }
  }
  return rows;
}

IndexerRows with_lengths(IndexerRows rows, const Tensor& lengths, const Tensor& leader,
                         Extent extent) {
  const int next_n = rows.per_sequence, batch = (rows.served.size() + next_n - 1) / next_n;
  rows.ends = data_of<const int32_t>(lengths, kIndex, leader);
  rows.causal = lengths.dims() == 1;
  const bool by_row = lengths.dims() == 2 && lengths.size(1) == next_n;
  if (!(rows.causal || by_row) || !covers(lengths.size(0), batch, extent)) {
    reject(lengths, "have shape [", batch, "] or [", batch, ", ", next_n, "]");
  }
  rows.end_sequence_stride = lengths.stride(0);
  rows.end_row_stride = by_row ? lengths.stride(1) : 0;
  if (!checks_metadata(leader)) return rows;

  HostCopies copies;
  const IndexerRows host = with_host_lengths(rows, copies, lengths);
  for (int row = 0; row < rows.served.end; ++row) {
    const int length = host.stated(row).end;
    if (length < kLeastLength || length > rows.keys) {
      fail(lengths.name, " must be from ", kLeastLength, " to the ", rows.keys,
           " keys that a row has room for; got ", length, " for sequence ", row / next_n);
    }
  }
  return rows;
}

void check_pages(const IndexerParams& p, const Tensor& lengths, const Tensor& block_table) {
  if (!checks_metadata(lengths)) return;
  HostCopies copies;
  IndexerParams host = p;
  host.rows = with_host_lengths(p.rows, copies, lengths);
  host.k.block_table = host_data(copies, block_table, host.k.table_stride);
  for (int row = 0; row < p.rows.served.end; ++row) {
    const int32_t* pages = host.pages_of(row);
    const int used = (host.rows.range(row).end + p.k.page_size - 1) / p.k.page_size;
    for (int entry = 0; entry < used; ++entry) {
      if (!Interval{0, p.k.pages}.holds(pages[entry])) {
        fail(block_table.name, " must hold pages below ", p.k.pages, "; got ", pages[entry],
             " at [", row / p.rows.per_sequence, ", ", entry, "]");
      }
    }
  }
}

}  // namespace kernelcut::indexer
