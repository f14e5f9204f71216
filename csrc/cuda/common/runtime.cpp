#include "cuda/common/runtime.h"

#include <stdexcept>
#include <string>

namespace kernelcut::cuda {
namespace {

// With room for its own attributes.
class LaunchConfig : public cudaLaunchConfig_t {
 public:
  LaunchConfig(int64_t blocks, unsigned cluster_blocks, int threads, int shared_bytes)
      : cudaLaunchConfig_t{} {
    gridDim = dim3(blocks);
    blockDim = dim3(threads);
    dynamicSmemBytes = shared_bytes;
    attrs = attributes_;
    if (cluster_blocks > 1)
      add(cudaLaunchAttributeClusterDimension).clusterDim = {cluster_blocks, 1, 1};
  }
  LaunchConfig(const LaunchConfig&) = delete;

  cudaLaunchAttributeValue& add(cudaLaunchAttributeID id) {
    attrs[numAttrs].id = id;
    return attrs[numAttrs++].val;
  }

 private:
  cudaLaunchAttribute attributes_[2] = {};
};

}  // namespace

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
  const int blocks = count_resident_blocks(context);
  __atomic_store_n(cached, blocks, __ATOMIC_RELEASE);
  return blocks;
}

int Kernel::count_resident_blocks(const LaunchContext& context) const {
  if (cluster_blocks_ > 1) {
    // A cluster lies within one group of processors, so some of them may be left over.
    const LaunchConfig config(cluster_blocks_, cluster_blocks_, threads_, shared_bytes_);
    int clusters = 0;
    check(cudaOccupancyMaxActiveClusters(&clusters, function_, &config),
          "find a kernel's occupancy");
    return clusters * cluster_blocks_;
  }
  int per_processor = 0, processors = 0;
  check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&per_processor, function_, threads_,
                                                      shared_bytes_),
        "find a kernel's occupancy");
  check(cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, context.device),
        "count the multiprocessors");
  return per_processor * processors;
}

void Kernel::enqueue(const LaunchContext& context, int64_t blocks, Start start,
                     const void** arguments) {
  resident_blocks(context);
  LaunchConfig config(blocks, cluster_blocks_, threads_, shared_bytes_);
  config.stream = static_cast<cudaStream_t>(context.stream);
  if (start == Start::kEarly) {
    config.add(cudaLaunchAttributeProgrammaticStreamSerialization)
        .programmaticStreamSerializationAllowed = 1;
  }
  check(cudaLaunchKernelExC(&config, function_, const_cast<void**>(arguments)), "launch a kernel");
}

}  // namespace kernelcut::cuda
