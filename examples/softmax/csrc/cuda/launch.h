// A warp takes a row, and keeps it in shared memory so that it is read once.
#pragma once

#include <cuda_fp16.h>

#include <stdexcept>

#include "params.h"

#define SOFTMAX_DEVICE __device__

namespace softmax {

using Half = __half;

struct Warp {
  static constexpr int kSize = 32;
  __device__ int rank() const { return threadIdx.x; }

  __device__ float max(float value) const {
    for (int gap = 16; gap; gap /= 2) value = fmaxf(value, __shfl_xor_sync(~0u, value, gap));
    return value;
  }

  __device__ float sum(float value) const {
    for (int gap = 16; gap; gap /= 2) value += __shfl_xor_sync(~0u, value, gap);
    return value;
  }
};

template <class Row>
__global__ void each_row(Params p) {
  extern __shared__ float kept[];
  Row::run(p, blockIdx.x, kept, Warp{});
}

template <class Row, int kWidth>
void launch(const Params& p) {
  if (p.rows == 0) return;
  constexpr int kBytes = kWidth * sizeof(float);
  cudaFuncSetAttribute(each_row<Row>, cudaFuncAttributeMaxDynamicSharedMemorySize, kBytes);
  each_row<Row><<<p.rows, Warp::kSize, kBytes, static_cast<cudaStream_t>(p.stream)>>>(p);
  if (const cudaError_t error = cudaGetLastError()) {
    throw std::runtime_error(cudaGetErrorString(error));
  }
}

}  // namespace softmax
