// Part of the SYCL library: gives each launcher a C name, under which forwarders.cpp finds it.
#include "kernelcut_tables.h"

namespace kernelcut {

#define KC_LAUNCHER(Table, name) \
  Table::Launcher name;          \
  extern "C" __attribute__((visibility("default"))) Table::Launcher* const kernelcut_##name = name;
#include "sycl_launchers.inc"

}  // namespace kernelcut
