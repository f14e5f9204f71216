// Errors about a caller's arguments. Their text is built only once a check has failed.
#pragma once

#include <sstream>
#include <stdexcept>

namespace kernelcut {

struct ValueError : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

struct TypeError : std::logic_error {
  using std::logic_error::logic_error;
};

template <class Error = ValueError, class... Parts>
[[noreturn]] __attribute__((cold, noinline)) void fail(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw Error(message.str());
}

}  // namespace kernelcut
