// The append of compat.flash_attn_with_kvcache, which the cache's kernel runs.
#include "binding/cache_op.h"
#include "binding/element_rows.h"
#include "cache_append_call.h"
#include "common/append_params.h"

namespace kernelcut::append {
namespace {

DType float_type(const Tensor& tensor) {
  const DType type = element_type(tensor);
  if (is_quantised(type) && !is_fp8(type)) {
    reject<TypeError>(tensor, "have a 32-, 16- or 8-bit floating-point dtype in an append");
  }
  return type;
}

// Fills the parameters. Every tensor must be on the device of `lengths`, which has one entry for
// each sequence.
class Reader {
 public:
  explicit Reader(const Tensor& cache_seqlens) : lengths(cache_seqlens) {
    if (lengths.dims() != 1) reject(lengths, "have shape [batch]");
    p.batch = checked_size(lengths, 0);
    p.lengths = indices(lengths, p.batch);
    p.wide_packets = true;
  }

  int32_t* indices(const Tensor& tensor, int count, int dims = 1) const {
    if (!tensor) return nullptr;
    if (!(tensor.view.dtype == DLDataType{kDLInt, 32, 1})) {
      reject<TypeError>(tensor, "be torch.int32");
    }
    if (tensor.dims() != dims || tensor.size(0) != count) {
      reject(tensor, "have shape [", count, dims == 1 ? "]" : ", pages for each sequence]");
    }
    require_same_device(tensor, lengths);
    require_dense_rows(tensor);
    return static_cast<int32_t*>(tensor.data());
  }

  void read_pages(const Tensor& cache, const Tensor& table) {
    if (cache.dims() != 4) reject(cache, "have shape [pages, page size, KV heads, head dim]");
    p.pages = checked_size(cache, 0);
    p.page_size = checked_size(cache, 1);
    p.block_table = indices(table, p.batch, 2);
    p.table_stride = table ? table.stride(0) : 0;
    p.capacity = std::min<int64_t>(p.page_size * (table ? table.size(1) : 1), kUnbounded);
  }

  // Gives the number of pairs that the tables turn.
  int read_rotary(const CacheAppendArguments& a) {
    const Tensor &cos = a.rotary_cos, &sin = a.rotary_sin;
    if (!cos) return 0;
    if (cos.dims() != 2) reject(cos, "have shape [positions, rotary dim / 2]");
    if (!sin || !has_shape(sin, {cos.size(0), cos.size(1)})) {
      fail("rotary_sin must have the shape of rotary_cos (", cos, ")");
    }
    p.rotary.cos = {checked_data(cos), 0, cos.stride(0), 0};
    p.rotary.sin = {checked_data(sin), 0, sin.stride(0), 0};
    p.rotary.cos_type = float_type(cos);
    p.rotary.sin_type = float_type(sin);
    p.rotary.starts = a.rotary_seqlens ? indices(a.rotary_seqlens, p.batch) : p.lengths;
    p.rotary.interleaved = a.rotary_interleaved;
    p.rotary.queries_in_order = a.queries_in_order;
    p.rotary.positions = checked_size(cos, 0);
    return cos.empty() ? 0 : checked_size(cos, 1);
  }

  void read_rows(AppendParams::Operand operand, const Tensor& source, const Tensor& offsets,
                 const Tensor& target, const Tensor& scale, int pairs) {
    if (!source) return;
    AppendedRows& rows = p.rows[operand];
    if (offsets ? source.dims() != 3 : source.dims() != 4 || source.size(0) != p.batch) {
      reject(source, "have shape [", p.batch, ", tokens, heads, head dim], or come with offsets");
    }
    rows.offsets = indices(offsets, p.batch + 1);
    rows.tokens_each = offsets ? 0 : checked_size(source, 1);
    rows.heads = checked_size(source, -2);
    rows.head_dim = checked_size(source, -1);
    rows.pairs = pairs;
    const int64_t tokens = offsets ? source.size(0) : int64_t{p.batch} * rows.tokens_each;
    if (std::max(tokens * AppendParams::kOperands, int64_t{rows.heads} * rows.head_dim) >=
        kUnbounded) {
      reject(source, "have fewer tokens, or fewer elements for each");
    }
    rows.tokens = static_cast<int>(tokens);
    if (2 * pairs > rows.head_dim) reject(source, "have the ", 2 * pairs, " dims that are turned");

    if (!target) fail(target.name, " must be a torch.Tensor; got None");
    if (operand == AppendParams::kQueries
            ? !has_shape(target, {tokens, rows.heads, rows.head_dim})
            : !has_shape(target, {p.pages, p.page_size, rows.heads, rows.head_dim})) {
      reject(target, "have the heads and the head dim of ", source.name, " (", source, ")");
    }
    require_separate_rows(target);
    checked_data(source);
    checked_data(target);
    rows.source = view_of(source);
    rows.target = view_of(target);
    rows.source_type = float_type(source);
    rows.target_type = float_type(target);
    if (is_fp8(rows.source_type) || operand == AppendParams::kQueries) {
      require_same_dtype(source, target);
    } else {
      rows.scale = scalars_of(scale, lengths, p.batch, rows.heads);
    }
  }

  const Tensor lengths;
  AppendParams p{};

 private:
  void* checked_data(const Tensor& tensor) {
    require_same_device(tensor, lengths);
    require_dense_rows(tensor);
    p.wide_packets &= suits_wide_packets(tensor);
    return tensor.data();
  }
};

py::object call(py::handle router, py::handle arguments) {
  const CacheAppendArguments a(arguments);
  if (!a.k_cache && !a.v_cache) fail("k_cache or v_cache must be a tensor; got None for both");
  Reader reader(a.cache_seqlens);
  AppendParams& p = reader.p;
  reader.read_pages(a.k_cache ? a.k_cache : a.v_cache, a.block_table);
  const int pairs = reader.read_rotary(a);
  reader.read_rows(AppendParams::kQueries, a.q, a.cu_seqlens_q, a.turned_q, {}, pairs);
  reader.read_rows(AppendParams::kKeys, a.k, a.cu_seqlens_k_new, a.k_cache, a.k_descale, pairs);
  reader.read_rows(AppendParams::kValues, a.v, a.cu_seqlens_k_new, a.v_cache, a.v_descale, 0);
  p.seqused_k = reader.indices(a.seqused_k, p.batch);
  p.cu_seqlens_q = reader.indices(a.equal_offsets, p.batch + 1);
  p.queries_each = static_cast<int>(a.queries_each);
  require_apart(a.v_cache, a.k_cache);
  for (const Tensor* cache : {&a.k_cache, &a.v_cache}) {
    for (const Tensor* source : {&a.q, &a.k, &a.v}) require_apart(*cache, *source);
  }
  if (p.batch == 0) {
    for (AppendedRows& rows : p.rows) rows.tokens = 0;
  }

  return run_cache_op(router, reader.lengths, &p, true);
}

const Export exported("cache_append", call);

}  // namespace
}  // namespace kernelcut::append
