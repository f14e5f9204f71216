// The indexer's calls. Those that take queries give logits, or with a `topk`, indices.
#include <algorithm>

#include "binding/dispatch.h"
#include "binding/indexer_arguments.h"
#include "binding/python_scalars.h"
#include "binding/views.h"

namespace py = pybind11;

namespace kernelcut::indexer {
namespace {

using Task = IndexerParams::Task;

int size_of(const char* name, py::handle object) {
  const int64_t size = count_of(name, object);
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
py::object score(py::handle router, const Tensor& q, IndexerParams& p, py::handle topk) {
  p.task = topk.is_none() ? Task::kLogits : Task::kBoth;
  if (p.task == Task::kBoth) p.index_stride = p.top_k = size_of("topk", topk);
  const auto* kernel = kernel_for(router, q, checked_size(q, -1), p.k.paged ? p.k.page_size : 0);
  if (!kernel) return use_reference();

  const Torch& torch = Torch::get();
  const int rows = p.rows.served.size();
  const py::object result =
      p.task == Task::kLogits
          ? torch.new_empty(q, {rows, p.logits.columns}, DType::kFP32)
          : py::handle(static_cast<PyObject*>(q.object))
                .attr("new_empty")(py::make_tuple(rows, p.top_k),
                                   py::arg("dtype") = py::module_::import("torch").attr("int32"));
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

py::object contiguous(py::handle router, py::handle q, py::handle k, py::handle scale,
                      py::handle weights, py::handle starts, py::handle ends,
                      py::handle max_seqlen_k, py::handle clean_logits, py::handle topk) {
  const Torch& torch = Torch::get();
  const Tensor queries = torch.borrow("q", q);
  IndexerParams p{};
  p.q = queries_of(queries, torch.borrow("weights", weights), /*paged=*/false);
  p.k = contiguous_keys(queries, torch.borrow("kv[0]", k), torch.borrow("kv[1]", scale));
  p.rows = rows_of(queries.size(0), queries.size(0), p.k.page_size);

  const int bound = size_of("max_seqlen_k", max_seqlen_k);
  p.logits.from_start = bound > 0;
  p.logits.columns = bound > 0 ? bound : p.rows.keys;
  p.logits.clean = flag_of("clean_logits", clean_logits);
  if (p.logits.clean && p.logits.from_start) {
    fail("clean_logits must be False with a max_seqlen_k, which is ", bound, "; got True");
  }
  p.rows.longest = std::min(p.rows.keys, p.logits.columns);

  if (topk.is_none() || !starts.is_none() || !ends.is_none()) {
    p.rows = with_ranges(p.rows, torch.borrow("cu_seq_len_k_start", starts),
                         torch.borrow("cu_seq_len_k_end", ends), queries, Extent::kExact);
  } else if (p.rows.longest < p.rows.keys) {
    fail("max_seqlen_k must be at least the ", p.rows.keys, " keys of the last row; got ", bound);
  } else {
    p.rows.causal = true;
  }
  return score(router, queries, p, topk);
}

py::object paged(py::handle router, py::handle q, py::handle kv_cache, py::handle weights,
                 py::handle context_lens, py::handle block_table, py::handle max_context_len,
                 py::handle clean_logits, py::handle topk) {
  const Torch& torch = Torch::get();
  const bool gives_logits = topk.is_none();
  const Tensor queries = torch.borrow("q", q), table = torch.borrow("block_table", block_table);
  const Tensor lengths = torch.borrow("context_lens", context_lens);
  IndexerParams p{};
  p.q = queries_of(queries, torch.borrow("weights", weights), /*paged=*/true);
  p.k = paged_keys(queries, torch.borrow(gives_logits ? "kv_cache" : "kv", kv_cache), table);
  p.logits.columns = size_of(gives_logits ? "max_context_len" : "max_seqlen_k", max_context_len);
  p.logits.clean = flag_of("clean_logits", clean_logits);

  const int64_t room = p.k.pages ? int64_t{checked_size(table, 1)} * p.k.page_size : 0;
  const int64_t bound = gives_logits || p.logits.columns ? p.logits.columns : kUnbounded - 1;
  p.rows = rows_of(queries.size(0) * queries.size(1), queries.size(1), std::min(room, bound));
  p.rows = with_lengths(p.rows, lengths, queries, Extent::kExact);
  check_pages(p, lengths, table);
  return score(router, queries, p, topk);
}

// With a `next_n`, `ends` holds the lengths of sequences of so many rows. The kernel of any
// `head_dim` will do.
py::object top_k(py::handle router, int head_dim, py::handle logits, py::handle starts,
                 py::handle ends, py::handle next_n, py::handle indices, py::handle row_count,
                 py::handle row_stride, py::handle column_stride, py::handle count) {
  const Torch& torch = Torch::get();
  const Tensor scores = torch.borrow("logits", logits), out = torch.borrow("indices", indices);
  const int rows = size_of("numRows", row_count);
  IndexerParams p{Task::kTopK};
  p.top_k = size_of("topK", count);
  p.logits = given_logits(scores, rows, integer_of("stride0", row_stride),
                          integer_of("stride1", column_stride));
  p.indices = given_indices(out, scores, rows, p.top_k);
  p.index_stride = out.stride(0);
  if (next_n.is_none()) {
    p.rows = with_ranges(rows_of(rows, rows, p.logits.columns), torch.borrow("rowStarts", starts),
                         torch.borrow("rowEnds", ends), scores, Extent::kAtLeast);
  } else {
    const int per_sequence = size_of("next_n", next_n);
    if (per_sequence == 0) reject_scalar<ValueError>("next_n", "at least 1", next_n);
    p.rows = with_lengths(rows_of(rows, per_sequence, p.logits.columns),
                          torch.borrow("seq_lens", ends), scores, Extent::kAtLeast);
  }
  const auto* kernel = kernel_for(router, scores, head_dim, 0);
  if (!kernel) return use_reference();
  launch(scores, *kernel, p, rows && p.top_k);
  return py::none();
}

const Registration registration([](py::module_& module) {
  module.def("indexer_contiguous", contiguous);
  module.def("indexer_paged", paged);
  module.def("indexer_top_k", top_k);
});

}  // namespace
}  // namespace kernelcut::indexer
