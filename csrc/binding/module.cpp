// kernelcut._C: validate, look up, launch.
#include <pybind11/pybind11.h>

#include <tuple>

#include "binding/attention_arguments.h"
#include "binding/attention_dispatch.h"
#include "binding/launch_context.h"
#include "binding/python_scalars.h"
#include "binding/torch_bridge.h"

namespace py = pybind11;

namespace kernelcut {
namespace {

thread_local LaunchPlan last_plan;

bool is_base2(py::handle base) {
  if (PyUnicode_Check(base.ptr())) {
    if (PyUnicode_CompareWithASCIIString(base.ptr(), "e") == 0) return false;
    if (PyUnicode_CompareWithASCIIString(base.ptr(), "2") == 0) return true;
  }
  reject_scalar<ValueError>("lse_base", "'e' or '2'", base);
}

const char* name_of(DType dtype) { return kDTypeNames[static_cast<int>(dtype)]; }

// `router` is a kernelcut._routing.Router: it maps a CUDA ordinal, or -1 for the CPU, to an
// implementation or None, and words the error when there is no kernel.
py::object attention(py::handle router, py::handle q, py::handle k, py::handle v,
                     py::handle max_seqlen_q, py::handle cu_seqlens_q, py::handle max_seqlen_k,
                     py::handle cu_seqlens_k, py::handle seqused_k, py::handle softmax_scale,
                     py::handle causal, py::handle window_size, py::handle softcap,
                     py::handle alibi_slopes, py::handle block_table, py::handle return_softmax_lse,
                     py::handle out, py::handle q_descale, py::handle k_descale,
                     py::handle v_descale, py::handle num_splits, py::handle s_aux,
                     py::handle lse_base) {
  last_plan = {};
  const Torch& torch = Torch::get();
  AttentionArguments a{};
  a.q = torch.borrow("q", q);
  a.k = torch.borrow("k", k);
  a.v = torch.borrow("v", v);
  a.out = torch.borrow_optional("out", out);
  KernelKey key{{}, torch.dtype_of(a.q), torch.dtype_of(a.k), {}};
  key.o = a.out ? torch.dtype_of(a.out) : is_fp8(a.q) ? DType::kBF16 : key.q;

  a.cu_seqlens_q = torch.borrow("cu_seqlens_q", cu_seqlens_q);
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
  a.lse_base2 = is_base2(lse_base);
  const bool with_lse = flag_of("return_softmax_lse", return_softmax_lse);
  const int64_t longest_query = count_of("max_seqlen_q", max_seqlen_q);
  count_of("max_seqlen_k", max_seqlen_k);

  AttentionParams p = check_inputs(a);
  if (a.out) p.out = check_output(a, p);

  const DLDevice device = a.q.view.device;
  const py::int_ ordinal(a.q.on_cpu() ? -1 : device.device_id);
  const py::object implementation = router[ordinal];
  std::optional<LaunchPlan> plan;
  if (!implementation.is_none()) {
    key.implementation = static_cast<Implementation>(implementation.cast<int>());
    plan = LaunchPlan::find(key, p, longest_query);
  }
  if (!plan) {
    return router.attr("raise_miss")(
        ordinal, kOpNames[static_cast<int>(required_op(longest_query))], name_of(key.q),
        name_of(key.kv), name_of(key.o), py::make_tuple(p.head_dim_qk, p.head_dim_v),
        a.block_table ? p.page_size : 0);
  }

  py::object result = py::reinterpret_borrow<py::object>(out);
  if (!a.out) {
    result = torch.new_empty(a.q, {p.total_q, p.heads, p.head_dim_v}, key.o);
    a.out = torch.borrow("out", result);
    p.out = check_output(a, p);
  }
  if (with_lse) {
    const py::object lse = torch.new_empty(a.q, {p.heads, p.total_q}, DType::kFP32);
    p.lse = static_cast<float*>(torch.borrow("lse", lse).data());
    result = py::make_tuple(result, lse);
  }

  TorchLaunchContext context =
      a.q.on_cpu() ? TorchLaunchContext(torch.threads())
                   : TorchLaunchContext(device.device_id, torch.current_stream(device));
  {
    const py::gil_scoped_release unlocked;
    plan->run(p, context);
  }
  last_plan = *plan;
  return result;
}

py::list last_kernels() {
  py::list names;
  for (const LaunchPlan::Launch& launch : last_plan) names.append(launch.kernel->name);
  return names;
}

template <class Names>
py::tuple tuple_of(const Names& names) {
  py::list items;
  for (const char* name : names) items.append(name);
  return py::tuple(items);
}

// The name of the kernel that the dispatch table holds for a point, or None.
py::object kernel_name(int op, int implementation, int q, int kv, int o, int head_dim_qk,
                       int head_dim_v) {
  const KernelEntry* kernel = find_kernel(
      static_cast<Op>(op), static_cast<Implementation>(implementation), static_cast<DType>(q),
      static_cast<DType>(kv), static_cast<DType>(o), head_dim_qk, head_dim_v);
  return kernel ? py::object(py::str(kernel->name)) : py::none();
}

void translate_type_error(std::exception_ptr thrown) {
  try {
    std::rethrow_exception(thrown);
  } catch (const TypeError& error) {
    PyErr_SetString(PyExc_TypeError, error.what());
  }
}

}  // namespace
}  // namespace kernelcut

PYBIND11_MODULE(_C, module) {
  using namespace kernelcut;
  py::register_local_exception_translator(translate_type_error);
  module.def("attention", attention);
  module.def("last_kernels", last_kernels, "The kernels that this thread's last call launched.");
  module.def("kernel_name", kernel_name);
  module.def("manifest_json", manifest_json);
  module.attr("OPS") = tuple_of(kOpNames);
  module.attr("IMPLEMENTATIONS") = tuple_of(kImplementationNames);
  module.attr("DTYPES") = tuple_of(kDTypeNames);
}
