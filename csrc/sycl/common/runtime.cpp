#include "sycl/common/runtime.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <mutex>
#include <stdexcept>
#include <string>
#include <sycl/exception_list.hpp>
#include <sycl/properties/queue_properties.hpp>

namespace kernelcut::xpu {
namespace {

void rethrow_first(const sycl::exception_list& errors) {
  for (const std::exception_ptr& error : errors) std::rethrow_exception(error);
}

struct CpuDevice {
  sycl::queue queue{sycl::cpu_selector_v, rethrow_first, sycl::property::queue::in_order{}};
  // One call at a time, so that an error reaches the thread that caused it. A kernel takes every
  // core anyway.
  std::mutex turn;
  pid_t process = getpid();
};

CpuDevice& cpu_device() {
  // Never freed, because the SYCL runtime may shut down before statics do.
  static CpuDevice* const device = new CpuDevice;
  return *device;
}

void run_on_cpu_device(const std::function<void(sycl::queue&)>& submit) {
  CpuDevice& device = cpu_device();
  if (device.process != getpid()) {
    throw std::runtime_error(
        "the SYCL runtime does not survive fork: start this process with the 'spawn' method");
  }
  const std::lock_guard<std::mutex> lock(device.turn);
  try {
    submit(device.queue);
  } catch (...) {
    device.queue.wait();  // earlier kernels still use the call's memory
    throw;
  }
  device.queue.wait_and_throw();
}

}  // namespace

void with_queue(const LaunchContext& context, const std::function<void(sycl::queue&)>& submit) {
  try {
    context.stream ? submit(*static_cast<sycl::queue*>(context.stream)) : run_on_cpu_device(submit);
  } catch (const sycl::exception& error) {
    throw std::runtime_error(std::string("SYCL error: ") + error.what());
  }
}

int busy_sub_groups(const sycl::queue& queue) {
  // A compute unit is a GPU's vector engine with its 8 threads, or a CPU's core, where several
  // work-groups each even out the load.
  const sycl::device device = queue.get_device();
  return device.get_info<sycl::info::device::max_compute_units>() * (device.is_cpu() ? 16 : 8);
}

MatrixEngine matrix_engine(const sycl::queue& queue) {
  const sycl::device device = queue.get_device();
  if (device.is_cpu()) {
    const char* const lanes = std::getenv("KERNELCUT_EMULATED_LANES");
    return {lanes && std::string(lanes) == "8" ? 8 : 16, true};
  }
  if (!device.has(sycl::aspect::ext_intel_matrix)) {
    throw std::runtime_error(
        "this GPU has no matrix engine: set KERNELCUT_DISABLE=implementation=xmx");
  }
  const auto sizes = device.get_info<sycl::info::device::sub_group_sizes>();
  return {static_cast<int>(*std::min_element(sizes.begin(), sizes.end())), false};
}

}  // namespace kernelcut::xpu

// For kernelcut._runtime.sycl: the CPU device's name, or null if there is none.
extern "C" __attribute__((visibility("default"))) const char* kernelcut_sycl_cpu_device() {
  try {
    static const std::string name =
        kernelcut::xpu::cpu_device().queue.get_device().get_info<sycl::info::device::name>();
    return name.c_str();
  } catch (const std::exception&) {
    return nullptr;
  }
}
