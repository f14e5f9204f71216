#include "cuda/common/tensor_map.h"

#include <numeric>
#include <stdexcept>
#include <string>

#include "cuda/common/runtime.h"

namespace kernelcut::sm90 {
namespace {

// Looked up at run time, so that the extension imports on a host with no driver.
auto find_encoder() {
  void* function = nullptr;
  constexpr char kName[] = "cuTensorMapEncodeTiled";
#if CUDART_VERSION >= 12050  // CUDA 13 has only this form, and 12.4 only the other
  const auto status = cudaGetDriverEntryPointByVersion(kName, &function, 12000, cudaEnableDefault);
#else
  const auto status = cudaGetDriverEntryPoint(kName, &function, cudaEnableDefault);
#endif
  cuda::check(status, "find cuTensorMapEncodeTiled");
  if (!function) throw std::runtime_error("the CUDA driver lacks cuTensorMapEncodeTiled");
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
}

}  // namespace

int box_keys(const AttentionParams& p, int block_keys) {
  const int keys = p.block_table ? std::gcd(p.page_size, block_keys) : block_keys;
  return keys % 8 == 0 ? keys : 0;
}

bool encode_tensor_map(CUtensorMap& map, const AttentionParams& p, const TensorView& tensor,
                       int element_bytes, int dims, int keys) {
  const cuuint64_t sizes[] = {cuuint64_t(dims), cuuint64_t(p.page_size), cuuint64_t(p.kv_heads),
                              cuuint64_t(p.pages)};
  const int64_t steps[] = {tensor.token_stride, tensor.head_stride, tensor.page_stride};
  cuuint64_t strides[3];
  for (int i = 0; i < 3; ++i) {
    const int64_t bytes = sizes[i + 1] == 1 ? 16 : steps[i] * element_bytes;
    if (sizes[i + 1] == 0 || bytes <= 0 || bytes % 16) return false;
    strides[i] = bytes;
  }
  if (reinterpret_cast<uintptr_t>(tensor.data) % 16) return false;

  static const auto encode = find_encoder();
  const cuuint32_t box[] = {cuuint32_t(128 / element_bytes), cuuint32_t(keys), 1, 1};
  const cuuint32_t dense[] = {1, 1, 1, 1};
  const auto attempt = [&] {
    return encode(
        &map, element_bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16,
        4, tensor.data, sizes, strides, box, dense, CU_TENSOR_MAP_INTERLEAVE_NONE,
        CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  };
  CUresult status = attempt();
  if (status == CUDA_ERROR_INVALID_CONTEXT) {
    // A thread that has launched nothing has no context. Any other must keep its own, which may be
    // a green one.
    int device = 0;
    cuda::check(cudaGetDevice(&device), "find the current device");
    cuda::check(cudaSetDevice(device), "select a device");
    status = attempt();
  }
  if (status == CUDA_SUCCESS) return true;
  throw std::runtime_error("CUDA failed to encode a tensor map: error " + std::to_string(status));
}

}  // namespace kernelcut::sm90
