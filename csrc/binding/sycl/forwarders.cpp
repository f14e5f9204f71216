// Part of the extension: its tables' SYCL rows, which call the launchers of the SYCL library.
#include <dlfcn.h>

#include <stdexcept>
#include <string>

#include "kernelcut_tables.h"

namespace kernelcut {
namespace {

template <class Params>
Params params_of(void (*launcher)(const Params&, LaunchContext&));

template <class Table>
using Params = decltype(params_of(Table::Kernel::launch));

// Only kernelcut._runtime.sycl may load the library, since it first compares the runtimes.
template <class Table>
typename Table::Launcher* exported(const char* symbol) {
  void* const library = dlopen(KC_SYCL_LIBRARY, RTLD_NOW | RTLD_NOLOAD);
  void* const address = library ? dlsym(library, symbol) : nullptr;
  if (!address) {
    throw std::runtime_error(std::string(symbol) + " is in no loaded " KC_SYCL_LIBRARY
                                                   ": install kernelcut again");
  }
  return *static_cast<typename Table::Launcher**>(address);
}

}  // namespace

#define KC_LAUNCHER(Table, name)                                    \
  void name(const Params<Table>& p, LaunchContext& context) {       \
    static const auto launch = exported<Table>("kernelcut_" #name); \
    launch(p, context);                                             \
  }
#include "sycl_launchers.inc"

}  // namespace kernelcut
