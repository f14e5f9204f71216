// Gives launchers torch's stream, threads and memory, with the call's device current.
#pragma once

#include <functional>
#include <vector>

#include "common/launch.h"

namespace kernelcut {

// Needs no GIL, except to destroy an XPU's.
class TorchLaunchContext final : public LaunchContext {
 public:
  explicit TorchLaunchContext(int cpu_threads) { threads = cpu_threads; }
  TorchLaunchContext(int gpu, void* gpu_stream);
  // For an XPU. What `lend` gives stays valid for as long as `lend` itself.
  TorchLaunchContext(void* queue, std::function<void*(size_t)> lend) : lend_(std::move(lend)) {
    stream = queue;
  }
  TorchLaunchContext(const TorchLaunchContext&) = delete;
  TorchLaunchContext& operator=(const TorchLaunchContext&) = delete;
  ~TorchLaunchContext();

  void* scratch(size_t bytes) override;
  size_t scratch_bytes() const { return scratch_bytes_; }

 private:
  struct Cuda;

  const Cuda* cuda_ = nullptr;  // null on other devices
  std::function<void*(size_t)> lend_;
  void* device_guard_ = nullptr;
  std::vector<void*> held_;
  size_t scratch_bytes_ = 0;
};

}  // namespace kernelcut
