// qgemm_check IMPLEMENTATION BITS GROUP multiplies matrices of several shapes, compares each
// product with one in double precision, and names its kernel. With no arguments it prints the
// manifest.
#include <packed/weights.h>

#include <cmath>
#include <cstdio>
#include <random>
#include <vector>

#include "qgemm.h"

namespace {

const char* check(qgemm::Implementation implementation, int bits, int group, size_t m, size_t n) {
  constexpr size_t k = 150;
  std::mt19937 random(m);
  std::uniform_real_distribution<float> real(-1, 1);
  std::vector<float> a(m * k), scales(k * n), c(m * n, NAN);
  std::vector<uint8_t> b(k * n);
  for (float& value : a) value = real(random);
  for (float& value : scales) value = real(random);
  for (uint8_t& byte : b) byte = random();

  const auto weight = bits == 4 ? qgemm::Weight::kU4b8 : qgemm::Weight::kU8b128;
  const qgemm::Problem problem{a.data(), b.data(), scales.data(), c.data(), m, n, k};
  const char* kernel = qgemm::multiply(implementation, weight, group, problem).name;

  const auto unpack = bits == 4 ? packed::U4B8::at : packed::U8B128::at;
  for (size_t at = 0; at < m * n; ++at) {
    double sum = 0, magnitude = 0;
    for (size_t d = 0, i = at / n, j = at % n; d < k; ++d) {
      const double scale = scales[(group < 0 ? 0 : d / group) * n + j];
      const double term = a[i * k + d] * scale * unpack(b.data(), d * n + j);
      sum += term;
      magnitude += std::fabs(term);
    }
    if (!(std::fabs(c[at] - sum) <= 1e-5 * magnitude)) {
      throw std::logic_error(std::string(kernel) + " gives a wrong product");
    }
  }
  return kernel;
}

}  // namespace

int main(int count, char** words) try {
  if (count != 4) return std::puts(qgemm::manifest_json()) < 0;
  const bool on_sycl = std::string(words[1]) == "sycl";
  const auto implementation = on_sycl ? qgemm::Implementation::kSycl : qgemm::Implementation::kCpu;
  // One under each size that is tuned on, so that every winner runs, and on a part of a tile.
  for (const size_t rows : {1, 2, 3, 7, 15, 31, 63, 127}) {
    for (const size_t columns : {15, 31, 63, 127, 191, 255, 319, 575, 1087}) {
      std::puts(check(implementation, std::stoi(words[2]), std::stoi(words[3]), rows, columns));
    }
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
