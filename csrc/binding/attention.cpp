// The attention call, dense or sparse: which kernels it launches, and for which of its sequences.
#include "binding/attention_arguments.h"
#include "binding/dispatch.h"
#include "binding/python_scalars.h"
#include "common/latent.h"

namespace py = pybind11;

namespace kernelcut::attention {
namespace {

using Table = AttentionTable;

// The most queries of a sequence that goes to `decode`.
constexpr int kMaxDecodeQueries = 8;

// Padding rows can hide a short sequence from this count. That costs only speed, except under
// batch invariance, where a short sequence must always meet the same kernel.
bool has_short_sequences(const AttentionParams& p, int64_t max_seqlen_q) {
  const int64_t longest = max_seqlen_q < p.total_q ? max_seqlen_q : p.total_q;
  return p.num_splits == 1 || p.total_q - (p.batch - 1) * longest <= kMaxDecodeQueries;
}

// Those that a sparse call has too.
template <class AnyTable>
unsigned shared_features(const AttentionArguments& a, const AttentionParams& p, bool with_lse) {
  return AnyTable::kSAux * bool(a.sinks) | AnyTable::kReturnSoftmaxLse * with_lse |
         AnyTable::kSequsedK * bool(a.seqused_k) | AnyTable::kQV * bool(a.q_v) |
         AnyTable::kNumSplits * (p.num_splits == 1);
}

unsigned features_of(const AttentionArguments& a, const AttentionParams& p, bool with_lse) {
  return Table::kCausal * a.causal |
         Table::kWindowSize * (a.window_left >= 0 || a.window_right >= 0) |
         Table::kSoftcap * (a.softcap != 0) | Table::kAlibiSlopes * bool(a.alibi_slopes) |
         shared_features<Table>(a, p, with_lse);
}

// `decode`, if there is one, takes the short sequences from `kernel`.
template <class Kernel>
void launch(const Tensor& q, AttentionParams p, const Kernel* kernel, const Kernel* decode) {
  Launches launches(q);
  p.min_queries = decode ? kMaxDecodeQueries + 1 : 1;
  p.max_queries = kUnbounded;
  if (kernel) launches.run(*kernel, p);
  p.min_queries = 1;
  p.max_queries = kMaxDecodeQueries;
  if (decode) launches.run(*decode, p);
}

// Allocates what the caller did not pass, and points `p` at it.
py::object new_results(AttentionArguments& a, AttentionParams& p, py::handle out, DType out_type,
                       bool with_lse) {
  const Torch& torch = Torch::get();
  py::object result = py::reinterpret_borrow<py::object>(out);
  if (!a.out) {
    result = torch.new_empty(a.q, {p.total_q, p.heads, p.head_dim_v}, out_type);
    a.out = torch.borrow("out", result);
    p.out = check_output(a, p);
  }
  if (!with_lse) return result;
  const py::object lse = torch.new_empty(a.q, {p.heads, p.total_q}, DType::kFP32);
  p.lse = static_cast<float*>(torch.borrow("lse", lse).data());
  return py::make_tuple(result, lse);
}

py::object call(py::handle router, py::handle q, py::handle k, py::handle v,
                py::handle max_seqlen_q, py::handle cu_seqlens_q, py::handle max_seqlen_k,
                py::handle cu_seqlens_k, py::handle seqused_k, py::handle softmax_scale,
                py::handle causal, py::handle window_size, py::handle softcap,
                py::handle alibi_slopes, py::handle block_table, py::handle return_softmax_lse,
                py::handle out, py::handle q_descale, py::handle k_descale, py::handle v_descale,
                py::handle num_splits, py::handle s_aux, py::handle lse_base, py::handle q_v,
                py::handle indices) {
  const Torch& torch = Torch::get();
  AttentionArguments a{};
  a.q = torch.borrow("q", q);
  a.k = torch.borrow("k", k);
  a.v = torch.borrow("v", v);
  a.q_v = torch.borrow_optional("q_v", q_v);
  a.indices = torch.borrow_optional("indices", indices);
  a.out = torch.borrow_optional("out", out);
  a.scaled_rows = a.indices && is_fp8(a.k) && a.k.dims() && a.k.size(-1) == sizeof(ScaledRow);
  const DType q_type = torch.dtype_of(a.q);
  const DType kv_type = a.scaled_rows ? DType::kE4M3 : torch.dtype_of(a.k);
  const DType out_type = a.out ? torch.dtype_of(a.out) : is_fp8(a.q) ? DType::kBF16 : q_type;

  a.cu_seqlens_q = a.indices ? torch.borrow_optional("cu_seqlens_q", cu_seqlens_q)
                             : torch.borrow("cu_seqlens_q", cu_seqlens_q);
  a.cu_seqlens_k = torch.borrow_optional("cu_seqlens_k", cu_seqlens_k);
  a.seqused_k = torch.borrow_optional("seqused_k", seqused_k);
  a.block_table = torch.borrow_optional("block_table", block_table);
  // Engines pass descales with unquantised tensors too, where they mean nothing.
  if (is_fp8(a.q)) a.q_descale = torch.borrow_optional("q_descale", q_descale);
  if (is_fp8(a.k)) a.k_descale = torch.borrow_optional("k_descale", k_descale);
  if (is_fp8(a.k)) a.v_descale = torch.borrow_optional("v_descale", v_descale);
  a.alibi_slopes = torch.borrow_optional("alibi_slopes", alibi_slopes);
  a.sinks = torch.borrow_optional("s_aux", s_aux);

  a.default_scale = softmax_scale.is_none();
  if (!a.default_scale) a.softmax_scale = number_of("softmax_scale", softmax_scale);
  if (!softcap.is_none()) a.softcap = number_of("softcap", softcap);
  a.causal = flag_of("causal", causal);
  a.window_left = a.window_right = -1;
  if (!window_size.is_none()) {
    std::tie(a.window_left, a.window_right) = pair_of("window_size", window_size);
  }
  a.num_splits = integer_of("num_splits", num_splits);
  a.lse_base2 = is_base2("lse_base", lse_base);
  const bool with_lse = flag_of("return_softmax_lse", return_softmax_lse);
  const int64_t longest_query = count_of("max_seqlen_q", max_seqlen_q);
  count_of("max_seqlen_k", max_seqlen_k);

  AttentionParams p = check_inputs(a);
  if (a.out) p.out = check_output(a, p);

  const int page = a.block_table ? p.page_size : 0;
  const bool has_rows = p.total_q > 0 && p.batch > 0;
  const auto kernel_of = [&](auto table, auto op, unsigned features, Need need) {
    return route<decltype(table)>(
        router, a.q, {op, q_type, kv_type, out_type, {p.score_dims(), p.head_dim_v}, page},
        features, need);
  };
  const auto run = [&](auto kernel, decltype(kernel) decode) {
    if (!kernel) return use_reference();
    py::object result = new_results(a, p, out, out_type, with_lse);
    launch(a.q, p, has_rows ? kernel : nullptr, decode);
    return result;
  };
  if (a.indices) {
    const unsigned features = shared_features<SparseTable>(a, p, with_lse);
    return run(kernel_of(SparseTable{}, SparseTable::Op::kSparse, features, Need::kRequired), {});
  }

  const bool prefills = longest_query > kMaxDecodeQueries;
  const unsigned features = features_of(a, p, with_lse);
  const Table::Op op = prefills ? Table::Op::kPrefill : Table::Op::kDecode;
  const Table::Kernel* kernel = kernel_of(Table{}, op, features, Need::kRequired);
  const bool mixed = prefills && has_rows && has_short_sequences(p, longest_query);
  return run(kernel,
             mixed ? kernel_of(Table{}, Table::Op::kDecode, features, Need::kOptional) : nullptr);
}

const Registration registration([](py::module_& module) { module.def("attention", call); });

}  // namespace
}  // namespace kernelcut::attention
