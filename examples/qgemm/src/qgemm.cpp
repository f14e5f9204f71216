#include "qgemm.h"

namespace qgemm {

const GemmTable::Kernel& multiply(Implementation implementation, Weight weight, int group,
                                  const Problem& p) {
  if (p.m == 0 || p.n == 0 || p.k == 0) throw std::invalid_argument("a matrix is empty");
  using Size = long long;
  const GemmTable::Shape shape{Size(p.m), Size(p.n), Size(p.k)};
  const auto& kernel = GemmTable::pick(implementation, {weight, group, {}}, shape);
  kernel.launch(p);
  return kernel;
}

}  // namespace qgemm
