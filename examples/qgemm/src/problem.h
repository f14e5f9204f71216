// c = a * b, where b is quantised. Every matrix is row-major.
#pragma once

#include <cstddef>
#include <cstdint>

namespace qgemm {

struct Problem {
  const float* a;       // [m, k]
  const uint8_t* b;     // [k, n], packed
  const float* scales;  // [groups, n], where a group is some rows of b
  float* c;             // [m, n]
  size_t m, n, k;
};

// The row of `scales` for a row of b.
constexpr size_t group_of(size_t row, int group) { return group < 0 ? 0 : row / group; }

}  // namespace qgemm
