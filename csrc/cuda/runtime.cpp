#include "cuda/runtime.h"

#include <stdexcept>
#include <string>

namespace kernelcut::cuda {

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // so that a later call does not report this one's failure
  throw std::runtime_error(std::string("CUDA failed to ") + action + ": " +
                           cudaGetErrorString(status));
}

int Kernel::resident_blocks(const LaunchContext& context) {
  int uncached = 0;
  int* cached = context.device < kCachedDevices ? &resident_blocks_[context.device] : &uncached;
  if (const int blocks = __atomic_load_n(cached, __ATOMIC_ACQUIRE)) return blocks;

  check(cudaFuncSetAttribute(function_, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes_),
        "reserve a kernel's shared memory");
  int per_processor = 0, processors = 0;
  check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&per_processor, function_, threads_,
                                                      shared_bytes_),
        "find a kernel's occupancy");
  check(cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, context.device),
        "count the multiprocessors");
  __atomic_store_n(cached, per_processor * processors, __ATOMIC_RELEASE);
  return per_processor * processors;
}

void Kernel::enqueue(const LaunchContext& context, int64_t blocks, Start start,
                     const void** arguments) {
  resident_blocks(context);
  cudaLaunchAttribute early = {};
  early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  early.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(blocks);
  config.blockDim = dim3(threads_);
  config.dynamicSmemBytes = shared_bytes_;
  config.stream = static_cast<cudaStream_t>(context.stream);
  config.attrs = &early;
  config.numAttrs = start == Start::kEarly;
  check(cudaLaunchKernelExC(&config, function_, const_cast<void**>(arguments)), "launch a kernel");
}

}  // namespace kernelcut::cuda
