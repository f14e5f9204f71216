// Prefill on Hopper: a persistent kernel with one producer warpgroup and several consumers.
#pragma once

#include "cuda/runtime.h"
#include "cuda/sm90/consumer.cuh"
#include "cuda/sm90/producer.cuh"
#include "cuda/sm90/tensor_map.h"

namespace kernelcut::sm90 {

template <class Config>
inline constexpr int kPrefillThreads = 128 * (1 + Config::kConsumers);

template <class Config>
__global__ void __launch_bounds__(kPrefillThreads<Config>, 1)
    prefill_kernel(const __grid_constant__ KernelParams p, const __grid_constant__ TensorMaps maps,
                   Queue* queue) {
  constexpr int kAtLaunch = 65536 / kPrefillThreads<Config> / 8 * 8;
  constexpr int kSpare = kAtLaunch - Config::kProducerRegisters;
  constexpr int kConsumerRegisters = kAtLaunch + kSpare / Config::kConsumers / 8 * 8;

  extern __shared__ __align__(1024) char memory[];
  const SharedMemory<Config> shared(memory);
  if (threadIdx.x == 0) {
    shared.queries.init(4, 4 * Config::kConsumers);
    shared.keys.init(4, 4 * Config::kConsumers);
    shared.values.init(4, 4 * Config::kConsumers);
    fence_async_proxy();
    if (maps.box_keys) prefetch_map(maps.k);
    if (maps.box_keys && !kIsFp8<typename Config::KV>) prefetch_map(maps.v);
  }
  __syncthreads();
  wait_previous_kernel();
  release_next_kernel();
  if (blockIdx.x >= queue->blocks) return;

  if (warp_index() < 4) {
    give_up_registers<Config::kProducerRegisters>();
    Producer<Config>(p, maps, shared).run(queue);
  } else {
    take_registers<kConsumerRegisters>();
    Consumer<Config>(p, shared).run();
  }
}

template <class Config>
TensorMaps tensor_maps(const KernelParams& p) {
  constexpr int kBytes = sizeof(typename Config::KV);
  TensorMaps maps = {};
  const int keys = box_keys(p, Config::kBlockKeys);
  const bool keys_as_stored = sizeof(typename Config::Q) == kBytes;
  if (keys && keys_as_stored && !p.narrow_kv &&
      encode_tensor_map(maps.k, p, p.k, kBytes, p.head_dim_qk, keys) &&
      (kBytes == 1 || encode_tensor_map(maps.v, p, p.v, kBytes, p.head_dim_v, keys))) {
    maps.box_keys = keys;
  }
  return maps;
}

template <class Config>
void prefill(const AttentionParams& call, LaunchContext& context) {
  static Kernel fill(fill_queue<Config>, kQueueThreads, 0);
  static Kernel attend(prefill_kernel<Config>, kPrefillThreads<Config>,
                       SharedMemory<Config>::kBytes);

  const KernelParams p = KernelParams::of<Config>(call);
  const int blocks = attend.resident_blocks(context);
  void* queue = context.scratch(Queue::bytes(p.batch));
  fill.launch(context, 1, Start::kEarly, p, queue, blocks);
  attend.launch(context, blocks, Start::kEarly, p, tensor_maps<Config>(p), queue);
}

}  // namespace kernelcut::sm90
