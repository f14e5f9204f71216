// kernelcut._C. Each op adds itself from its own file.
#include "binding/module.h"

#include <cstring>
#include <new>

#include "binding/dispatch.h"
#include "binding/python_scalars.h"

namespace kernelcut {
namespace {

py::Object last_kernels() {
  const py::Object names = py::list();
  for (const char* name : Trace::last().kernels) names.attr("append")(py::text(name));
  return names;
}

py::Object last_scratch_bytes() { return py::integer(Trace::last().scratch_bytes); }

py::Object manifest() { return py::text(manifest_json()); }

// The address of the kernel that a router has chosen for a point, which it gets as its bytes.
py::Object find_kernel(py::Handle family, py::Handle implementation, py::Handle point_bytes,
                       py::Handle variant) {
  char* bytes;
  Py_ssize_t size;
  if (PyBytes_AsStringAndSize(point_bytes.ptr(), &bytes, &size) != 0) throw py::Raised();
  const void* kernel = nullptr;
  for_each_table([&](auto table) {
    using Table = decltype(table);
    typename Table::Point point;
    if (Table::kFamily != integer_of("family", family) || size != sizeof(point)) return;
    std::memcpy(&point, bytes, sizeof(point));
    kernel = Table::find(Implementation(integer_of("implementation", implementation)), point,
                         py::str(variant).c_str());
  });
  if (!kernel) {
    throw std::runtime_error("the extension was built from other declarations: build it again");
  }
  return py::Object::of(PyLong_FromVoidPtr(const_cast<void*>(kernel)));
}

[[maybe_unused]] const Export exports[] = {
    Export::of<find_kernel>("find_kernel"),
    Export::of<last_kernels>("last_kernels"),
    Export::of<last_scratch_bytes>("last_scratch_bytes"),
    Export::of<manifest>("manifest_json"),
};

PyObject* python_type_of(const std::exception& error) {
  if (dynamic_cast<const TypeError*>(&error)) return PyExc_TypeError;
  if (dynamic_cast<const std::invalid_argument*>(&error)) return PyExc_ValueError;
  if (dynamic_cast<const std::length_error*>(&error)) return PyExc_ValueError;
  if (dynamic_cast<const std::bad_alloc*>(&error)) return PyExc_MemoryError;
  return PyExc_RuntimeError;
}

}  // namespace

std::vector<PyMethodDef>& Export::all() {
  static std::vector<PyMethodDef> methods;
  return methods;
}

void Export::raise_in_python(const std::exception& error) {
  if (!dynamic_cast<const py::Raised*>(&error)) {
    PyErr_SetString(python_type_of(error), error.what());
  }
}

}  // namespace kernelcut

PyMODINIT_FUNC PyInit__C() {
  static PyModuleDef definition = [] {
    std::vector<PyMethodDef>& methods = kernelcut::Export::all();
    methods.push_back({});  // ends the list
    return PyModuleDef{PyModuleDef_HEAD_INIT, "_C", nullptr, 0, methods.data()};
  }();
  return PyModuleDef_Init(&definition);
}
