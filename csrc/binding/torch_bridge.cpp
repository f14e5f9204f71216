#include "binding/torch_bridge.h"

#include <algorithm>
#include <string>

namespace kernelcut {
namespace {

py::object interned(const char* name) {
  return py::reinterpret_steal<py::object>(PyUnicode_InternFromString(name));
}

}  // namespace

std::ostream& operator<<(std::ostream& stream, const Tensor& tensor) {
  const py::handle object = handle_of(tensor);
  return stream << text_of(object.attr("dtype")) << " of shape "
                << text_of(py::list(object.attr("shape"))) << " and strides "
                << text_of(py::list(object.attr("stride")())) << " on "
                << text_of(object.attr("device"));
}

const Torch& Torch::get() {
  // Not a guarded static: importing releases the GIL, and a second thread that then waited on the
  // guard would deadlock. Never freed, because the interpreter is gone before statics are.
  static const Torch* instance = nullptr;
  if (!instance) instance = new Torch;
  return *instance;
}

Torch::Torch()
    : requires_grad_name_(interned("requires_grad")),
      new_empty_name_(interned("new_empty")),
      dtype_keyword_(py::make_tuple(interned("dtype"))) {
  const py::object torch = py::module_::import("torch");
  tensor_type_ = torch.attr("Tensor");
  is_neg_ = tensor_type_.attr("is_neg");
  empty_like_ = torch.attr("empty_like");
  is_grad_enabled_ = torch.attr("is_grad_enabled");
  get_num_threads_ = torch.attr("get_num_threads");
  increment_version_ = torch.attr("_C").attr("_increment_version");

  const py::object capsule = py::getattr(tensor_type_, "__dlpack_c_exchange_api__", py::none());
  if (!PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api")) {
    fail<std::runtime_error>("kernelcut needs torch 2.10 or later; got torch ",
                             text_of(torch.attr("__version__")));
  }
  api_ =
      static_cast<DLPackExchangeAPI*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  if (api_->header.version.major != DLPACK_MAJOR_VERSION) {
    fail<std::runtime_error>("kernelcut was built for DLPack ", DLPACK_MAJOR_VERSION,
                             ", but this torch speaks DLPack ", api_->header.version.major);
  }

  // torch itself says how DLPack spells each declared dtype.
  const py::object declared = py::module_::import("kernelcut._runtime.dtypes").attr("TORCH_DTYPES");
  for (int i = 0; i < kDTypeCount; ++i) {
    torch_dtypes_[i] = declared[kDTypeNames[i]];
    const py::object sample =
        torch.attr("empty")(0, py::arg("dtype") = torch_dtypes_[i], py::arg("device") = "cpu");
    dlpack_dtypes_[i] = borrow("sample", sample).view.dtype;
  }
}

Tensor Torch::borrow(const char* name, py::handle object) const {
  if (!PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(tensor_type_.ptr()))) {
    fail<TypeError>(name, " must be a torch.Tensor; got ", Py_TYPE(object.ptr())->tp_name);
  }
  Tensor tensor{name, object.ptr()};
  if (api_->dltensor_from_py_object_no_sync(object.ptr(), &tensor.view) != 0) {
    const std::string reason = text_of(py::error_already_set().value());
    fail(name, " must be a dense tensor on the CPU, a CUDA device or an XPU: ",
         reason.substr(0, reason.find('\n')));
  }
  const DLDeviceType kind = tensor.view.device.device_type;
  if (kind != kDLCPU && kind != kDLCUDA && kind != kDLOneAPI) {
    reject(tensor, "be on the CPU, a CUDA device or an XPU");
  }
  if (!tensor.view.data && !tensor.empty()) reject(tensor, "have memory of its own");
  if (tensor.view.dtype.code != kDLInt && object.attr(requires_grad_name_).ptr() == Py_True &&
      is_grad_enabled_().ptr() == Py_True) {
    const std::string message =
        std::string(name) +
        " requires a gradient, but kernelcut has no backward pass; call it "
        "under torch.no_grad() or torch.inference_mode(), or detach the tensor";
    py::set_error(py::module_::import("kernelcut._ops.gradients").attr("GradientError"),
                  message.c_str());
    throw py::error_already_set();
  }
  return tensor;
}

bool Torch::is_negated(const Tensor& tensor) const {
  // Only the parts of a complex tensor come negated, and those are floats.
  const uint8_t kind = tensor.view.dtype.code;
  return (kind == kDLFloat || kind == kDLBfloat) && is_neg_(handle_of(tensor)).ptr() == Py_True;
}

void Torch::mark_written(const Tensor& tensor) const {
  if (is_negated(tensor)) reject(tensor, "not be a lazily negated view, since it is written");
  increment_version_(py::make_tuple(handle_of(tensor)));
}

DType Torch::dtype_of(const Tensor& tensor) const {
  // Only an op that knows a tensor's shape can tell that its bytes hold NVFP4.
  const auto is_plain = [](int i) { return static_cast<DType>(i) != DType::kNVFP4; };
  for (int i = 0; i < kDTypeCount; ++i) {
    if (dlpack_dtypes_[i] == tensor.view.dtype && is_plain(i)) return static_cast<DType>(i);
  }
  std::string known;
  for (int i = 0; i < kDTypeCount; ++i) {
    if (is_plain(i)) known += (known.empty() ? "" : ", ") + text_of(torch_dtypes_[i]);
  }
  reject<TypeError>(tensor, "have one of the dtypes ", known);
}

py::object Torch::new_empty(const Tensor& like, std::initializer_list<int64_t> shape,
                            DType dtype) const {
  const DLTensor& view = like.view;
  if (std::equal(shape.begin(), shape.end(), view.shape, view.shape + view.ndim) &&
      dlpack_dtypes_[static_cast<int>(dtype)] == view.dtype && like.is_contiguous()) {
    // With no arguments to parse, this takes a third less time.
    return empty_like_(handle_of(like));
  }
  py::tuple sizes(shape.size());
  for (size_t dim = 0; dim < shape.size(); ++dim) sizes[dim] = py::int_(shape.begin()[dim]);
  return new_empty(handle_of(like), sizes, torch_dtypes_[static_cast<int>(dtype)]);
}

py::object Torch::new_empty(py::handle like, py::handle sizes, py::handle dtype) const {
  // pybind11 would build the keyword's name and a bound method for each call.
  PyObject* const arguments[] = {like.ptr(), sizes.ptr(), dtype.ptr()};
  PyObject* result =
      PyObject_VectorcallMethod(new_empty_name_.ptr(), arguments, 2, dtype_keyword_.ptr());
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

int Torch::threads() const { return static_cast<int>(PyLong_AsLong(get_num_threads_().ptr())); }

void* Torch::current_stream(DLDevice device) const {
  void* stream = nullptr;
  if (api_->current_work_stream(device.device_type, device.device_id, &stream) != 0) {
    throw py::error_already_set();
  }
  return stream;
}

}  // namespace kernelcut
