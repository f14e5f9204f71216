#include "qgemm.h"

namespace qgemm {
namespace {

using Kernel = GemmTable::Kernel;

// A tile that every group allows, and so the one to ask for when nothing is built.
constexpr std::array<int, 3> kUsualTile{8, 16, 32};

// Tiles that overhang the product waste work, and each band of rows unpacks the weights again.
size_t work_of(const Kernel& kernel, const Problem& p) {
  constexpr size_t kUnpacking = 4;  // in multiplications
  const size_t rows = kernel.point.tile[0], columns = kernel.point.tile[1];
  const size_t tiles = (p.m + rows - 1) / rows * ((p.n + columns - 1) / columns);
  return tiles * columns * (rows + kUnpacking);
}

}  // namespace

const Kernel& multiply(Implementation implementation, Weight weight, int group, const Problem& p) {
  if (p.m == 0 || p.n == 0 || p.k == 0) throw std::invalid_argument("a matrix is empty");
  const Kernel* best = nullptr;
  for (const Kernel& kernel : GemmTable::kernels()) {
    const bool fits = kernel.implementation == implementation && kernel.point.weight == weight &&
                      kernel.point.group == group;
    if (fits && (!best || work_of(kernel, p) < work_of(*best, p))) best = &kernel;
  }
  if (!best) best = &GemmTable::require(implementation, {weight, group, kUsualTile});
  best->launch(p);
  return *best;
}

}  // namespace qgemm
