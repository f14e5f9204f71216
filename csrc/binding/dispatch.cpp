#include "binding/dispatch.h"

#include <strings.h>

#include <cstdlib>

namespace kernelcut {
namespace {

// DLPack gives no stream for an XPU, so this goes through Python.
TorchLaunchContext xpu_context(py::handle leader) {
  const py::object torch = py::module_::import("torch");
  const py::object stream = torch.attr("xpu").attr("current_stream")(leader.attr("device"));
  const auto lend = [torch, leader, held = py::list()](size_t bytes) {
    const py::gil_scoped_acquire locked;
    const py::object block = Torch::get().new_empty(leader, py::int_(bytes), torch.attr("uint8"));
    held.attr("append")(block);
    return PyLong_AsVoidPtr(block.attr("data_ptr")().ptr());
  };
  return {PyLong_AsVoidPtr(stream.attr("sycl_queue").ptr()), lend};
}

TorchLaunchContext context_for(const Tensor& leader) {
  const Torch& torch = Torch::get();
  const DLDevice device = leader.view.device;
  if (device.device_type == kDLOneAPI) return xpu_context(handle_of(leader));
  return leader.on_cpu() ? TorchLaunchContext(torch.threads())
                         : TorchLaunchContext(device.device_id, torch.current_stream(device));
}

}  // namespace

Trace& Trace::last() {
  thread_local Trace trace;
  return trace;
}

const void* routed_kernel(py::handle router, const void* key, size_t bytes) {
  const py::object address = router[py::bytes(static_cast<const char*>(key), bytes)];
  return PyLong_AsVoidPtr(address.ptr());
}

Launches::Launches(const Tensor& leader) : context_(context_for(leader)) {
  Trace::last().kernels.clear();
}

Launches::~Launches() { Trace::last().scratch_bytes = context_.scratch_bytes(); }

bool checks_metadata(const Tensor& leader) {
  if (leader.on_cpu()) return true;
  const char* setting = std::getenv("KERNELCUT_CHECK");
  if (!setting) return false;
  for (const char* off : kOffWords) {
    if (strcasecmp(setting, off) == 0) return false;
  }
  return leader.view.device.device_type != kDLCUDA ||
         py::module_::import("torch.cuda").attr("is_current_stream_capturing")().ptr() != Py_True;
}

Tensor HostCopies::operator()(const Tensor& tensor) {
  if (!tensor || tensor.on_cpu()) return tensor;
  return Torch::get().borrow(tensor.name, held_.emplace_back(handle_of(tensor).attr("cpu")()));
}

}  // namespace kernelcut
