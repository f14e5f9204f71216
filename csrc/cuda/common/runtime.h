// Checked kernel launches.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "common/launch.h"

namespace kernelcut::cuda {

// Throws std::runtime_error unless `status` is success.
void check(cudaError_t status, const char* action);

// kEarly is for kernels that call wait_previous_kernel() and were compiled for sm90.
enum class Start { kInOrder, kEarly };

// One for each kernel, so that its setup on a device is paid once.
class Kernel {
 public:
  // Clusters of more than one block need sm90, and launches of whole clusters.
  template <class... Parameters>
  Kernel(void (*function)(Parameters...), int threads, int shared_bytes, int cluster_blocks = 1)
      : function_(reinterpret_cast<const void*>(function)),
        threads_(threads),
        shared_bytes_(shared_bytes),
        cluster_blocks_(cluster_blocks) {}

  // How many blocks the device runs at once.
  int resident_blocks(const LaunchContext& context);

  // The arguments must have the exact types of the kernel's parameters.
  template <class... Arguments>
  void launch(const LaunchContext& context, int64_t blocks, Start start,
              const Arguments&... arguments) {
    const void* pointers[] = {&arguments...};
    enqueue(context, blocks, start, pointers);
  }

 private:
  static constexpr int kCachedDevices = 64;

  int count_resident_blocks(const LaunchContext& context) const;
  void enqueue(const LaunchContext& context, int64_t blocks, Start start, const void** arguments);

  const void* function_;
  int threads_, shared_bytes_, cluster_blocks_;
  int resident_blocks_[kCachedDevices] = {};
};

}  // namespace kernelcut::cuda
