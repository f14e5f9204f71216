// Gives launchers torch's stream, threads and memory, with the call's device current.
#pragma once

#include <vector>

#include "binding/torch_bridge.h"
#include "common/launch.h"

namespace kernelcut {

// Construction needs the GIL; scratch() does not.
class TorchLaunchContext final : public LaunchContext {
 public:
  TorchLaunchContext(const Torch& torch, DLDevice where);
  TorchLaunchContext(const TorchLaunchContext&) = delete;
  TorchLaunchContext& operator=(const TorchLaunchContext&) = delete;
  ~TorchLaunchContext();

  void* scratch(size_t bytes) override;

 private:
  struct Cuda;

  const Cuda* cuda_ = nullptr;  // null on the CPU
  void* device_guard_ = nullptr;
  std::vector<void*> held_;
};

}  // namespace kernelcut
