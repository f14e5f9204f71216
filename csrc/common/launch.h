// What a launcher gets from the framework, whatever its kernel family.
#pragma once

#include <cstddef>

namespace kernelcut {

// Launchers report failure by throwing std::runtime_error.
class LaunchContext {
 public:
  int device = 0;          // CUDA ordinal, already made current
  void* stream = nullptr;  // the framework's current stream or queue; null for CPU tensors
  int threads = 1;         // CPU threads that the kernel may use

  // Uninitialised memory on the call's device, aligned to 64 bytes or more. It comes from the
  // framework's allocator, so it is ordered on `stream` and safe under graph capture, and it is
  // held until the call's last launch has been queued.
  virtual void* scratch(size_t bytes) = 0;

  // Keeps step(context) for finish(), which follows the call's other launchers. A call has at most
  // one such step.
  template <class Step>
  void defer(const Step& step) {
    struct Kept final : Deferred {
      Step step;
      explicit Kept(const Step& kept) : step(kept) {}
      void run(LaunchContext& context) const override { step(context); }
    };
    deferred_ = new Kept(step);
  }

  void finish() {
    if (deferred_) deferred_->run(*this);
  }

 protected:
  ~LaunchContext() { delete deferred_; }

 private:
  struct Deferred {
    virtual void run(LaunchContext&) const = 0;
    virtual ~Deferred() = default;
  };

  const Deferred* deferred_ = nullptr;
};

}  // namespace kernelcut
