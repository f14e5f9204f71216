// Runs independent jobs on several threads.
#pragma once

#include <cstddef>
#include <functional>

namespace kernelcut::cpu {

// Calls job(index, worker) for each index below `count`, starting them in order. `worker` is below
// `threads`, and no two running jobs share one. Jobs must not throw.
void parallel_for(size_t count, int threads, const std::function<void(size_t, int)>& job);

}  // namespace kernelcut::cpu
