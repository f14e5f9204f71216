#include "cpu/common/threads.h"

#include <dlfcn.h>
#include <pthread.h>

#include <atomic>
#include <cstdio>
#include <cstring>
#include <future>
#include <vector>

namespace kernelcut::cpu {
namespace {

struct Queue {
  const std::function<void(size_t, int)>& job;
  size_t count;
  std::atomic<size_t> next_index{0};
  std::atomic<int> next_worker{0};
};

void drain(void* shared) {
  Queue& queue = *static_cast<Queue*>(shared);
  const int worker = queue.next_worker++;
  for (size_t index; (index = queue.next_index++) < queue.count;) queue.job(index, worker);
}

// Linux marks a process that has forked and not yet run exec, so this sees a fork that came before
// this code was loaded.
bool was_forked() {
  constexpr unsigned kForkedWithoutExec = 0x40;  // PF_FORKNOEXEC
  char status[256] = {};
  if (std::FILE* file = std::fopen("/proc/self/stat", "r")) {
    status[std::fread(status, 1, sizeof(status) - 1, file)] = 0;
    std::fclose(file);
  }
  const char* after_name = std::strrchr(status, ')');
  unsigned flags = 0;
  return after_name && std::sscanf(after_name, ") %*c %*d %*d %*d %*d %*d %u", &flags) == 1 &&
         (flags & kForkedWithoutExec);
}

// An OpenMP team does not survive fork: the child would wait for its threads for ever.
bool forked = was_forked();
[[maybe_unused]] const int fork_watch = pthread_atfork(nullptr, nullptr, [] { forked = true; });

// torch's OpenMP threads spin after each of its ops, so threads of our own would fight them for
// the cores. Borrow them instead. Linking OpenMP could load a second runtime beside torch's.
bool drain_on_openmp_team(Queue& queue, int threads) {
  using Parallel = void (*)(void (*)(void*), void*, unsigned threads, unsigned flags);
  static const auto parallel = reinterpret_cast<Parallel>(dlsym(RTLD_DEFAULT, "GOMP_parallel"));
  if (!parallel || forked) return false;
  parallel(drain, &queue, threads, 0);
  return true;
}

}  // namespace

void parallel_for(size_t count, int threads, const std::function<void(size_t, int)>& job) {
  Queue queue{job, count};
  if (threads > 1 && drain_on_openmp_team(queue, threads)) return;
  std::vector<std::future<void>> helpers;  // joined as they are destroyed
  for (int helper = 1; helper < threads; ++helper) {
    helpers.push_back(std::async(std::launch::async, drain, &queue));
  }
  drain(&queue);
}

}  // namespace kernelcut::cpu
