// For each line "BITS GROUP M N K" of its input, qgemm_time prints a JSON object with the CPU
// seconds that multiply() takes, and those of every built tile. Each is the least of its turns.
#include <algorithm>
#include <cstdio>
#include <ctime>
#include <map>

#include "benchmark.h"
#include "qgemm.h"

int main() {
  using namespace qgemm;
  constexpr int kTurns = 9;
  constexpr long long kWorkOfATurn = 1 << 21;
  GemmTable::Shape shape;
  for (int bits, group;
       std::scanf("%d %d %lld %lld %lld", &bits, &group, &shape.m, &shape.n, &shape.k) == 5;) {
    const Weight weight = bits == 4 ? Weight::kU4b8 : Weight::kU8b128;
    GemmBenchmark benchmark({weight, group, {}}, shape);
    const Problem problem = benchmark.problem();
    const long long calls = kWorkOfATurn / ((shape.m + 8) * shape.n * shape.k) + 1;

    std::map<std::string, double> least;
    const auto time = [&](const char* name, auto run) {
      const std::clock_t start = std::clock();
      for (long long call = 0; call < calls; ++call) run();
      const double taken = double(std::clock() - start) / CLOCKS_PER_SEC;
      double& own = least.emplace(name, INFINITY).first->second;
      own = std::min(own, taken / calls);
    };
    for (int turn = 0; turn < kTurns; ++turn) {
      time("multiply", [&] { multiply(Implementation::kCpu, weight, group, problem); });
      for (const GemmTable::Kernel& kernel : GemmTable::kernels()) {
        const bool fits = kernel.implementation == Implementation::kCpu &&
                          kernel.point.weight == weight && kernel.point.group == group;
        if (fits) time(kernel.name, [&] { kernel.launch(problem); });
      }
    }
    const char* before = "{";
    for (const auto& [name, seconds] : least) {
      std::printf("%s\"%s\": %g", std::exchange(before, ", "), name.c_str(), seconds);
    }
    std::puts("}");
  }
}
