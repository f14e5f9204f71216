// Errors about a caller's arguments. Their text is built only once a check has failed.
#pragma once

#include <pybind11/pybind11.h>

#include <initializer_list>
#include <sstream>
#include <stdexcept>

namespace kernelcut {

using ValueError = pybind11::value_error;
using TypeError = pybind11::type_error;

// A piece of a message, without its type. So the code that builds messages is compiled once, and
// not for each list of types.
struct MessagePart {
  template <class T>
  MessagePart(const T& part)
      : value(&part), print([](std::ostream& stream, const void* erased) {
          stream << *static_cast<const T*>(erased);
        }) {}

  template <size_t kSize>
  MessagePart(const char (&text)[kSize]) : value(text), print(print_text) {}

  static void print_text(std::ostream& stream, const void* text) {
    stream << static_cast<const char*>(text);
  }

  const void* value;
  void (*print)(std::ostream&, const void*);
};

template <class Error>
[[noreturn]] __attribute__((cold, noinline)) void fail_with(
    std::initializer_list<MessagePart> parts) {
  std::ostringstream message;
  for (const MessagePart& part : parts) part.print(message, part.value);
  throw Error(message.str());
}

template <class Error = ValueError, class... Parts>
[[noreturn]] __attribute__((always_inline)) inline void fail(const Parts&... parts) {
  fail_with<Error>({parts...});
}

}  // namespace kernelcut
