// The gathers from the FP8 caches that hold their own descales.
#include "binding/cache_op.h"
#include "binding/scaled_pages.h"
#include "common/scaled_cache_token.h"
#include "gather_index_keys_call.h"
#include "gather_last_rows_call.h"
#include "gather_rows_call.h"

namespace kernelcut::scaled_gather {
namespace {

// The tensors behind the members of ScaledGatherParams that have these names.
struct Sequences {
  Tensor block_table, offsets, first_keys, lengths, counts;

  std::array<Tensor*, 5> all() { return {&block_table, &offsets, &first_keys, &lengths, &counts}; }
};

const int32_t* ints_of(const Tensor& tensor) {
  if (!(tensor.view.dtype == DLDataType{kDLInt, 32, 1}))
    reject<TypeError>(tensor, "be torch.int32");
  return static_cast<const int32_t*>(tensor.data());
}

int length_of(const Tensor& tensor) {
  if (tensor.dims() != 1) reject(tensor, "have one dimension");
  return checked_size(tensor, 0);
}

StridedInts by_sequence(const Tensor& tensor, int count) {
  if (!tensor) return {};
  if (length_of(tensor) < count) reject(tensor, "have shape [", count, "]");
  return {ints_of(tensor), tensor.stride(0)};
}

void read_sequences(const Sequences& s, ScaledGatherParams& p) {
  const Tensor& table = s.block_table;
  if (table.dims() != 2 || table.size(0) < p.batch) {
    reject(table, "have shape [", p.batch, ", pages of a sequence]");
  }
  require_dense_rows(table);
  p.block_table = ints_of(table);
  p.table_stride = table.stride(0), p.table_width = checked_size(table, 1);
  p.offsets = by_sequence(s.offsets, p.batch + p.has_last_offset);
  p.first_keys = by_sequence(s.first_keys, p.batch);
  p.lengths = by_sequence(s.lengths, p.batch);
  p.counts = by_sequence(s.counts, p.batch);
}

// Reads the tensors, where checks_metadata() allows it.
void check_keys_exist(Sequences s, const Tensor& out, ScaledGatherParams p) {
  HostCopies on_host;
  for (Tensor* each : s.all()) *each = on_host(*each);
  read_sequences(s, p);
  const Tensor& asking = s.offsets ? s.offsets : s.counts ? s.counts : s.lengths;
  for (int i = 0; i < p.batch + p.has_last_offset; ++i) {
    const int asked = s.offsets ? p.offsets.at(i) : p.counts.at(i, p.lengths.at(i));
    const int least = i ? p.offsets.at(i - 1) : 0;
    if (asked < least || asked > p.width) {
      fail(asking.name, " must be from ", least, " to the ", p.width, " rows that ", out.name,
           " has room for; got ", asked, " at ", i);
    }
  }
  for (int row = 0; row < p.rows; ++row) {
    const GatheredKey key = gathered_key(p, row);
    if (key.sequence < 0 || gathered_place(p, key).page >= 0) continue;
    const int64_t entry = key.position / p.cache.page_size;
    if (key.position < 0 || entry >= p.table_width) {
      const Tensor& placing = s.lengths ? s.lengths : s.first_keys ? s.first_keys : s.offsets;
      fail("block_table must reach each key that is gathered; got ", p.table_width,
           " pages for key ", key.position, " of sequence ", key.sequence, ", whose ", placing.name,
           " is ", by_sequence(placing, p.batch).at(key.sequence));
    }
    fail("block_table must hold pages below ", p.cache.pages, "; got ",
         p.block_table[key.sequence * p.table_stride + entry], " at [", key.sequence, ", ", entry,
         "]");
  }
}

py::object gather(py::handle router, const Tensor& cache, const Tensor& out, Sequences sequences,
                  ScaledGatherParams& p) {
  require_separate_rows(out);
  require_same_device(cache, out);
  require_apart(out, cache);
  for (const Tensor* each : sequences.all()) {
    if (*each) require_same_device(*each, out);
    require_apart(out, *each);
  }
  read_sequences(sequences, p);
  if (checks_metadata(cache)) check_keys_exist(sequences, out, p);
  return run_cache_op(router, cache, &p, p.rows && p.cache.pages);
}

// For sequences that lie end to end in `out`.
ScaledGatherParams end_to_end(const Tensor& out, int batch) {
  if (out.dims() != 2) reject(out, "have shape [tokens, dims]");
  ScaledGatherParams p{};
  p.batch = batch, p.width = checked_size(out, 0), p.dims = checked_size(out, 1);
  p.rows = batch ? p.width : 0;
  p.out = {out.data(), 0, out.stride(0) * (out.view.dtype.bits / 8), 0};
  return p;
}

// Rows whose FP8 part is the whole latent may be read without their rope.
void require_descaled_rows(const Tensor& out, const RowLayout& layout) {
  if (element_type(out) != DType::kBF16) reject<TypeError>(out, "be torch.bfloat16");
  if (out.size(-1) != layout.dims() && out.size(-1) != kLatentDims) {
    reject(out, "have ", layout.dims(), " dims");
  }
  require_words(out);
}

py::object gather_rows(py::handle router, py::handle arguments) {
  const GatherRowsArguments a(arguments);
  ScaledGatherParams p = end_to_end(a.dst, std::min<int64_t>(a.batch_size, kUnbounded));
  p.cache = scaled_pages(a.src_cache, layout_with_rope_in(a.src_cache));
  require_descaled_rows(a.dst, p.cache.layout);
  return gather(router, a.src_cache, a.dst, {a.block_table, a.workspace_starts, a.seq_starts}, p);
}

py::object gather_last_rows(py::handle router, py::handle arguments) {
  const GatherLastRowsArguments a(arguments);
  if (a.out.dims() != 3) reject(a.out, "have shape [sequences, tokens, dims]");
  ScaledGatherParams p{};
  p.cache = scaled_pages(a.k_cache, layout_in(a.k_cache, RowFormat::kExponent), a.block_size);
  require_descaled_rows(a.out, p.cache.layout);
  const int rows = checked_size(a.out, 1);
  if (a.offset > rows) fail("offset must be at most the ", rows, " rows of out; got ", a.offset);
  p.batch = length_of(a.seq_lens), p.width = rows - a.offset, p.dims = a.out.size(2);
  if (a.out.size(0) < p.batch || int64_t{p.batch} * p.width >= kUnbounded) {
    reject(a.out, "have ", p.batch, " sequences, and under ", kUnbounded, " rows in all");
  }
  p.rows = p.batch * p.width;
  constexpr int kBytes = sizeof(BF16);
  p.out = {static_cast<BF16*>(a.out.data()) + a.offset * a.out.stride(1), a.out.stride(0) * kBytes,
           a.out.stride(1) * kBytes, 0};
  return gather(router, a.k_cache, a.out, {a.block_table, {}, {}, a.seq_lens, a.gather_lens}, p);
}

TensorView descales_beside(const Tensor& keys, const Tensor& scales, int groups) {
  const int bytes = scales.view.dtype.bits / 8;
  if (bytes != 1 && element_type(scales) != DType::kFP32) {
    reject<TypeError>(scales, "be torch.uint8 or torch.float32");
  }
  const bool has_rows =
      (scales.dims() == 1 || scales.dims() == 2) && scales.size(0) == keys.size(0);
  if (!has_rows || (scales.dims() == 2 ? scales.size(1) : 1) * bytes != 4 * groups) {
    reject(scales, "have shape [", keys.size(0), ", ", 4 * groups / bytes, "]");
  }
  if (scales.dims() == 2) require_words(scales);
  require_separate_rows(scales);
  require_same_device(scales, keys);
  require_apart(keys, scales);
  return {scales.data(), 0, scales.stride(0) * bytes, 0};
}

py::object gather_index_keys(py::handle router, py::handle arguments) {
  const GatherIndexKeysArguments a(arguments);
  ScaledGatherParams p = end_to_end(a.dst_k, std::max(length_of(a.cu_seq_lens) - 1, 0));
  p.has_last_offset = true;
  require_bytes(a.dst_k);
  const int64_t groups = a.kv_cache.dims() ? (a.kv_cache.size(-1) - p.dims) / 4 : 0;
  const auto layout = index_keys_of(p.dims, groups > 0 ? p.dims / groups : 0);
  if (!layout) {
    reject(a.kv_cache, "have shape [pages, page size, ", p.dims + 4, "] beside dst_k (", a.dst_k,
           ")");
  }
  p.cache = scaled_pages(a.kv_cache, *layout);
  p.descales = descales_beside(a.dst_k, a.dst_scale, layout->groups());
  require_apart(a.dst_scale, a.kv_cache);
  return gather(router, a.kv_cache, a.dst_k, {a.block_table, a.cu_seq_lens}, p);
}

const Export exports[] = {
    {"gather_rows", gather_rows},
    {"gather_last_rows", gather_last_rows},
    {"gather_index_keys", gather_index_keys},
};

}  // namespace
}  // namespace kernelcut::scaled_gather
