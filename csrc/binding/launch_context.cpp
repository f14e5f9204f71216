#include "binding/launch_context.h"

#include <dlfcn.h>

#include <algorithm>
#include <cstdint>
#include <new>

#include "binding/errors.h"

namespace kernelcut {
namespace {

constexpr std::align_val_t kHostAlignment{64};

template <class Function>
Function* find_in_torch(const char* name) {
  void* library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
  void* function = library ? dlsym(library, name) : nullptr;
  if (!function) fail<std::runtime_error>("this torch's libtorch_cuda.so lacks ", name);
  return reinterpret_cast<Function*>(function);
}

}  // namespace

// From torch's stable C interface. DLPack's allocator would make a tensor, at several us a call.
// Each returns 0 on success.
struct TorchLaunchContext::Cuda {
  template <class... Arguments>
  using Call = int32_t(Arguments...);

  Call<int32_t, void**>* enter_device =
      find_in_torch<Call<int32_t, void**>>("aoti_torch_create_cuda_guard");
  Call<void*>* leave_device = find_in_torch<Call<void*>>("aoti_torch_delete_cuda_guard");
  Call<uint64_t, void**>* allocate =
      find_in_torch<Call<uint64_t, void**>>("aoti_torch_cuda_caching_allocator_raw_alloc");
  Call<void*>* release = find_in_torch<Call<void*>>("aoti_torch_cuda_caching_allocator_raw_delete");
};

TorchLaunchContext::TorchLaunchContext(int gpu, void* gpu_stream) {
  static const Cuda cuda;
  cuda_ = &cuda;
  device = gpu;
  stream = gpu_stream;
  // torch's own guard, because its allocator goes by torch's idea of the current device.
  if (cuda.enter_device(device, &device_guard_) != 0) {
    fail<std::runtime_error>("could not make cuda:", device, " the current device");
  }
}

TorchLaunchContext::~TorchLaunchContext() {
  if (!cuda_) {
    for (void* block : held_) operator delete(block, kHostAlignment);
    return;
  }
  for (void* block : held_) cuda_->release(block);
  cuda_->leave_device(device_guard_);
}

void* TorchLaunchContext::scratch(size_t bytes) {
  bytes = std::max<size_t>(bytes, 1);
  scratch_bytes_ += bytes;
  if (lend_) return lend_(bytes);
  void* block = nullptr;
  if (!cuda_) {
    block = operator new(bytes, kHostAlignment, std::nothrow);
  } else if (cuda_->allocate(bytes, &block) != 0) {
    block = nullptr;
  }
  if (!block) fail<std::runtime_error>("out of memory: could not get ", bytes, " bytes of scratch");
  return held_.emplace_back(block);
}

}  // namespace kernelcut
