// Stands in for what a machine without an Intel GPU lacks: a device that fails, and XPU tensors.
#include <ATen/dlpack.h>
#include <dlfcn.h>

#include <future>
#include <sycl/detail/core.hpp>
#include <sycl/properties/queue_properties.hpp>
#include <utility>

static bool fails = false;

extern "C" void fail_the_next_call() { fails = true; }

// Loaded before the extension, this comes between it and the runtime's own.
void sycl::queue::wait_and_throw_proxy(const sycl::detail::code_location& place) {
  if (std::exchange(fails, false)) {
    submit([](sycl::handler& handler) {
      handler.host_task([] { throw sycl::exception(sycl::errc::runtime, "the device was lost"); });
    });
  }
  void* real =
      dlsym(RTLD_NEXT, "_ZN4sycl3_V15queue20wait_and_throw_proxyERKNS0_6detail13code_locationE");
  reinterpret_cast<void (*)(sycl::queue*, decltype(place))>(real)(this, place);
}

// torch's DLPack interface, except that it calls every tensor an XPU tensor.
extern "C" DLPackExchangeAPI* with_xpu_tensors(const DLPackExchangeAPI* torch) {
  static const DLPackExchangeAPI real = *torch;
  static DLPackExchangeAPI changed = real;
  changed.dltensor_from_py_object_no_sync = [](void* object, DLTensor* view) {
    const int status = real.dltensor_from_py_object_no_sync(object, view);
    view->device = {kDLOneAPI, 0};
    return status;
  };
  return &changed;
}

extern "C" sycl::queue* new_queue() {
  return new sycl::queue(sycl::cpu_selector_v, sycl::property::queue::in_order{});
}

static std::promise<void> gate;

extern "C" void hold(sycl::queue* queue) {
  gate = {};
  queue->submit([opened = gate.get_future().share()](sycl::handler& handler) {
    handler.host_task([opened] { opened.wait(); });
  });
}

extern "C" void release_and_wait(sycl::queue* queue) {
  gate.set_value();
  queue->wait();
}
