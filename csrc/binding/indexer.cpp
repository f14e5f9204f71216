// The indexer's calls. Those that take queries give logits, or with a `topk`, indices.
#include <algorithm>

#include "binding/dispatch.h"
#include "binding/indexer_arguments.h"
#include "binding/overlap.h"
#include "binding/views.h"
#include "indexer_contiguous_call.h"
#include "indexer_paged_call.h"
#include "indexer_top_k_call.h"

namespace kernelcut::indexer {
namespace {

using Task = IndexerParams::Task;

int size_of(const char* name, int64_t size) {
  if (size >= kUnbounded) fail(name, " must be below ", kUnbounded, "; got ", size);
  return static_cast<int>(size);
}

IndexerRows rows_of(int count, int per_sequence, int keys) {
  IndexerRows rows{{0, count}, std::max(per_sequence, 1)};
  rows.keys = rows.longest = keys;
  return rows;
}

const IndexerTable::Kernel* kernel_for(py::handle router, const Tensor& leader, int dim, int page) {
  return route<IndexerTable>(
      router, leader,
      {IndexerTable::Op::kIndexer, DType::kE4M3, DType::kE4M3, DType::kFP32, {dim, dim}, page});
}

void launch(const Tensor& leader, const IndexerTable::Kernel& kernel, const IndexerParams& p,
            bool has_output) {
  Launches launches(leader);
  if (has_output) launches.run(kernel, p);
}

// Allocates the result of a call that takes queries, and fills it.
py::object score(py::handle router, const Tensor& q, IndexerParams& p,
                 std::optional<int64_t> topk) {
  p.task = topk ? Task::kBoth : Task::kLogits;
  if (topk) p.index_stride = p.top_k = size_of("topk", *topk);
  const auto* kernel = kernel_for(router, q, checked_size(q, -1), p.k.paged ? p.k.page_size : 0);
  if (!kernel) return use_reference();

  const Torch& torch = Torch::get();
  const int rows = p.rows.served.size();
  const py::object result = p.task == Task::kLogits
                                ? torch.new_empty(q, {rows, p.logits.columns}, DType::kFP32)
                                : torch.new_empty(handle_of(q), py::make_tuple(rows, p.top_k),
                                                  py::module_::import("torch").attr("int32"));
  const Tensor out = torch.borrow("out", result);
  if (p.task == Task::kLogits) {
    p.logits.data = static_cast<float*>(out.data());
    p.logits.row_stride = p.logits.columns, p.logits.column_stride = 1;
  } else {
    p.indices = static_cast<int32_t*>(out.data());
  }
  launch(q, *kernel, p, !out.empty());
  return result;
}

py::object contiguous(py::handle router, py::handle arguments) {
  IndexerContiguousArguments a(arguments);
  a.k.name = "kv[0]", a.scale.name = "kv[1]";
  IndexerParams p{};
  p.q = queries_of(a.q, a.weights, /*paged=*/false);
  p.k = contiguous_keys(a.q, a.k, a.scale);
  p.rows = rows_of(a.q.size(0), a.q.size(0), p.k.page_size);

  const int bound = size_of("max_seqlen_k", a.max_seqlen_k);
  p.logits.from_start = bound > 0;
  p.logits.columns = bound > 0 ? bound : p.rows.keys;
  p.logits.clean = a.clean_logits;
  if (p.logits.clean && p.logits.from_start) {
    fail("clean_logits must be False with a max_seqlen_k, which is ", bound, "; got True");
  }
  p.rows.longest = std::min(p.rows.keys, p.logits.columns);

  if (!a.topk || a.cu_seq_len_k_start || a.cu_seq_len_k_end) {
    p.rows = with_ranges(p.rows, a.cu_seq_len_k_start, a.cu_seq_len_k_end, a.q, Extent::kExact);
  } else if (p.rows.longest < p.rows.keys) {
    fail("max_seqlen_k must be at least the ", p.rows.keys, " keys of the last row; got ", bound);
  } else {
    p.rows.causal = true;
  }
  return score(router, a.q, p, a.topk);
}

py::object paged(py::handle router, py::handle arguments) {
  IndexerPagedArguments a(arguments);
  if (a.topk) a.kv_cache.name = "kv";
  IndexerParams p{};
  p.q = queries_of(a.q, a.weights, /*paged=*/true);
  p.k = paged_keys(a.q, a.kv_cache, a.block_table);
  p.logits.columns = size_of(a.topk ? "max_seqlen_k" : "max_context_len", a.max_context_len);
  p.logits.clean = a.clean_logits;

  const int64_t room = p.k.pages ? int64_t{checked_size(a.block_table, 1)} * p.k.page_size : 0;
  const int64_t bound = !a.topk || p.logits.columns ? p.logits.columns : kUnbounded - 1;
  p.rows = rows_of(a.q.size(0) * a.q.size(1), a.q.size(1), std::min(room, bound));
  p.rows = with_lengths(p.rows, a.context_lens, a.q, Extent::kExact);
  check_pages(p, a.context_lens, a.block_table);
  return score(router, a.q, p, a.topk);
}

// The kernel of any `head_dim` will do.
py::object top_k(py::handle router, py::handle dims, py::handle arguments) {
  const int head_dim = static_cast<int>(count_of("head_dim", dims));
  IndexerTopKArguments a(arguments);
  const int rows = size_of("num_rows", a.num_rows);
  IndexerParams p{Task::kTopK};
  p.top_k = size_of("topk_tokens", a.topk_tokens);
  p.logits = given_logits(a.logits, rows, a.stride0, a.stride1);
  p.indices = given_indices(a.raw_topk_indices, a.logits, rows, p.top_k);
  p.index_stride = a.raw_topk_indices.stride(0);
  if (a.next_n) {
    a.cu_seqlen_ke.name = "seq_lens";
    if (*a.next_n == 0) fail("next_n must be at least 1; got 0");
    p.rows = with_lengths(rows_of(rows, size_of("next_n", *a.next_n), p.logits.columns),
                          a.cu_seqlen_ke, a.logits, Extent::kAtLeast);
  } else {
    p.rows = with_ranges(rows_of(rows, rows, p.logits.columns), a.cu_seqlen_ks, a.cu_seqlen_ke,
                         a.logits, Extent::kAtLeast);
  }
  for (const Tensor* read : {&a.logits, &a.cu_seqlen_ks, &a.cu_seqlen_ke})
    require_apart(a.raw_topk_indices, *read);
  const auto* kernel = kernel_for(router, a.logits, head_dim, 0);
  if (!kernel) return use_reference();
  launch(a.logits, *kernel, p, rows && p.top_k);
  return py::none();
}

const Export exports[] = {
    {"indexer_contiguous", contiguous},
    {"indexer_paged", paged},
    {"indexer_top_k", top_k},
};

}  // namespace
}  // namespace kernelcut::indexer
