// The few parts of Python's C API that the binding uses. A binding library's headers would add a
// tenth to every build.
#pragma once

#include <Python.h>

#include <exception>
#include <string>
#include <utility>

namespace kernelcut::py {

// Python's own exception is set already, and reaches the caller as it is.
struct Raised : std::exception {};

class Object;

// A borrowed reference, or null.
class Handle {
 public:
  Handle(PyObject* object = nullptr) : object_(object) {}

  PyObject* ptr() const { return object_; }
  explicit operator bool() const { return object_; }
  bool is_none() const { return object_ == Py_None; }

  Object attr(const char* name) const;
  Object attr(Handle name) const;
  Object operator[](Handle key) const;

  template <class... Arguments>
  Object operator()(const Arguments&... arguments) const;

  // `keywords` is a tuple that names the last arguments.
  template <class... Arguments>
  Object call_with(Handle keywords, const Arguments&... arguments) const;

 protected:
  PyObject* object_;
};

// An owned reference, or null.
class Object : public Handle {
 public:
  Object() = default;
  explicit Object(Handle shared) : Handle(shared) { Py_XINCREF(object_); }
  Object(const Object& other) : Object(Handle(other)) {}
  Object(Object&& other) noexcept : Handle(other.release()) {}
  ~Object() { Py_XDECREF(object_); }

  Object& operator=(Object other) {
    std::swap(object_, other.object_);
    return *this;
  }

  // Takes over the result of a call of the C API, which is null if that has raised.
  static Object of(PyObject* result) {
    if (!result) throw Raised();
    Object owner;
    owner.object_ = result;
    return owner;
  }

  PyObject* release() { return std::exchange(object_, nullptr); }
};

inline Object Handle::attr(const char* name) const {
  return Object::of(PyObject_GetAttrString(object_, name));
}

inline Object Handle::attr(Handle name) const {
  return Object::of(PyObject_GetAttr(object_, name.ptr()));
}

inline Object Handle::operator[](Handle key) const {
  return Object::of(PyObject_GetItem(object_, key.ptr()));
}

template <class... Arguments>
Object Handle::operator()(const Arguments&... arguments) const {
  return call_with(Handle(), arguments...);
}

template <class... Arguments>
Object Handle::call_with(Handle keywords, const Arguments&... arguments) const {
  PyObject* const all[] = {arguments.ptr()..., nullptr};
  const size_t named = keywords ? PyTuple_GET_SIZE(keywords.ptr()) : 0;
  return Object::of(
      PyObject_Vectorcall(object_, all, sizeof...(arguments) - named, keywords.ptr()));
}

inline Object none() { return Object(Py_None); }
inline Object integer(long long value) { return Object::of(PyLong_FromLongLong(value)); }
inline Object number(double value) { return Object::of(PyFloat_FromDouble(value)); }
inline Object text(const char* utf8) { return Object::of(PyUnicode_FromString(utf8)); }
inline Object interned(const char* name) { return Object::of(PyUnicode_InternFromString(name)); }
inline Object imported(const char* name) { return Object::of(PyImport_ImportModule(name)); }
inline Object list() { return Object::of(PyList_New(0)); }
inline Object list(Handle items) { return Object::of(PySequence_List(items.ptr())); }
inline Object repr(Handle object) { return Object::of(PyObject_Repr(object.ptr())); }

template <class... Items>
Object tuple(const Items&... items) {
  return Object::of(PyTuple_Pack(sizeof...(items), items.ptr()...));
}

inline std::string str(Handle object) {
  const Object printed = Object::of(PyObject_Str(object.ptr()));
  const char* utf8 = PyUnicode_AsUTF8(printed.ptr());
  if (!utf8) throw Raised();
  return utf8;
}

// Clears the exception that is set, and gives its message.
inline std::string take_error() {
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  PyErr_NormalizeException(&type, &value, &traceback);
  Py_XDECREF(type);
  Py_XDECREF(traceback);
  return str(Object::of(value));
}

class WithoutGil {
 public:
  WithoutGil() : state_(PyEval_SaveThread()) {}
  WithoutGil(const WithoutGil&) = delete;
  ~WithoutGil() { PyEval_RestoreThread(state_); }

 private:
  PyThreadState* state_;
};

class WithGil {
 public:
  WithGil() : state_(PyGILState_Ensure()) {}
  WithGil(const WithGil&) = delete;
  ~WithGil() { PyGILState_Release(state_); }

 private:
  PyGILState_STATE state_;
};

}  // namespace kernelcut::py
