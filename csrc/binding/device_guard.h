// Makes a call's device current for as long as its kernels are being launched.
#pragma once

#include <dlpack.h>

#ifdef KERNELCUT_WITH_CUDA
#include <cuda_runtime_api.h>
#endif

#include "binding/errors.h"

namespace kernelcut {

#ifdef KERNELCUT_WITH_CUDA

class DeviceGuard {
 public:
  explicit DeviceGuard(DLDevice device) {
    if (device.device_type != kDLCUDA) return;
    int current = 0;
    check(cudaGetDevice(&current), device);
    // Set even when it is current already: that gives a new thread the context that driver calls
    // need.
    check(cudaSetDevice(device.device_id), device);
    if (current != device.device_id) previous_ = current;
  }
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;
  ~DeviceGuard() {
    if (previous_ >= 0) cudaSetDevice(previous_);
  }

 private:
  static void check(cudaError_t status, DLDevice device) {
    if (status == cudaSuccess) return;
    cudaGetLastError();  // or the next launch would be blamed for it
    fail<std::runtime_error>("could not use cuda:", device.device_id, " with CUDA runtime ",
                             CUDART_VERSION / 1000, ".", CUDART_VERSION % 1000 / 10, ": ",
                             cudaGetErrorString(status));
  }

  int previous_ = -1;
};

#else

struct DeviceGuard {
  explicit DeviceGuard(DLDevice) {}
};

#endif

}  // namespace kernelcut
