// Shares out tokens that are each little work, in runs that are worth a thread's while.
#pragma once

#include <cstdint>

#include "common/launch.h"
#include "cpu/common/threads.h"

namespace kernelcut::cpu {

// Loops over a packet this wide are vectorised, where those of kPacketWidth are only unrolled.
inline constexpr int kLongPacket = 32;

template <class Job>
void for_each_token(int tokens, int64_t elements_each, const LaunchContext& context, Job job) {
  constexpr int64_t kElementsInRun = 1 << 15;
  const int64_t length = kElementsInRun / (elements_each + 1) + 1;
  const int64_t runs = (tokens + length - 1) / length;
  parallel_for(runs, runs < context.threads ? runs : context.threads, [&](int64_t run, int) {
    for (int64_t token = run * length; token < (run + 1) * length && token < tokens; ++token) {
      job(token);
    }
  });
}

}  // namespace kernelcut::cpu
