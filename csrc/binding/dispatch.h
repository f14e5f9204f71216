// What every op does once its arguments are checked: find its kernel, and launch it.
#pragma once

#include <type_traits>
#include <vector>

#include "binding/launch_context.h"
#include "binding/module.h"
#include "binding/torch_bridge.h"
#include "kernelcut_tables.h"

namespace kernelcut {

// What this thread's last call did, for verify and the tests.
struct Trace {
  std::vector<const char*> kernels;
  size_t scratch_bytes = 0;

  static Trace& last();
};

// kOptional is for a kernel that the call can do without.
enum class Need : int { kOptional, kRequired };

// `router` is a Router of _runtime/routing.py. It decides once for each key, and raises on a miss.
// It gives the address of a Table::Kernel, or null.
const void* routed_kernel(py::handle router, const void* key, size_t bytes);

// The kernel for a call on the device of `leader`, where `features` are bits of Table::Feature.
// Null when the reference is to serve it, which the op tells Python with use_reference().
template <class Table>
const typename Table::Kernel* route(py::handle router, const Tensor& leader,
                                    const typename Table::Point& point, unsigned features = 0,
                                    Need need = Need::kRequired) {
  const struct {
    int family;
    Need need;
    int device_type, device_id;
    unsigned features;
    typename Table::Point point;
  } key{Table::kFamily, need, leader.view.device.device_type, leader.view.device.device_id,
        features,       point};
  static_assert(std::has_unique_object_representations_v<decltype(key)>);
  return static_cast<const typename Table::Kernel*>(routed_kernel(router, &key, sizeof(key)));
}

inline py::object use_reference() {
  Trace::last() = {};
  return py::reinterpret_borrow<py::object>(Py_NotImplemented);
}

// The launches of one call, on the device of `leader` and without the GIL.
class Launches {
 public:
  explicit Launches(const Tensor& leader);
  ~Launches();

  template <class Kernel, class Params>
  void run(const Kernel& kernel, const Params& params) {
    Trace::last().kernels.push_back(kernel.name);
    kernel.launch(params, context_);
  }

  void finish() { context_.finish(); }

 private:
  TorchLaunchContext context_;
  py::gil_scoped_release unlocked_;
};

// Whether a call reads its lengths and indices to check them. The CPU always does. A GPU must wait
// for them, so it does only under KERNELCUT_CHECK, and never while a graph is captured.
bool checks_metadata(const Tensor& leader);

// Gives tensors as the host can read them, and keeps the copies alive.
class HostCopies {
 public:
  Tensor operator()(const Tensor& tensor);

 private:
  std::vector<py::object> held_;
};

}  // namespace kernelcut
