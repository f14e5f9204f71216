// What `tune` runs each candidate on.
#pragma once

#include <packed/weights.h>

#include <cmath>
#include <vector>

#include "qgemm_tables.h"

namespace qgemm {

// Its inputs are small integers, so that a right product is exact in whichever order it is summed.
class GemmBenchmark {
 public:
  GemmBenchmark(const GemmTable::Point& point, const GemmTable::Shape& shape)
      : point_(point),
        m_(shape.m),
        n_(shape.n),
        k_(shape.k),
        a_(random<float>(m_ * k_, 4)),
        b_(random<uint8_t>(k_ * n_, 256)),
        scales_(random<float>((group_of(k_ - 1, point.group) + 1) * n_, 4)),
        c_(m_ * n_, NAN) {}

  Problem problem() { return {a_.data(), b_.data(), scales_.data(), c_.data(), m_, n_, k_}; }

  void run(const GemmTable::Kernel& kernel) { kernel.launch(problem()); }

  // Compares c * x with a * (b * x), which costs far less than the product.
  bool is_right() {
    const auto unpack =
        point_.weight == GemmTable::Weight::kU4b8 ? packed::U4B8::at : packed::U8B128::at;
    const std::vector<double> x = random<double>(n_, 1024);
    std::vector<double> bx(k_);
    for (size_t d = 0; d < k_; ++d) {
      const float* scales = &scales_[group_of(d, point_.group) * n_];
      for (size_t j = 0; j < n_; ++j) bx[d] += x[j] * scales[j] * unpack(b_.data(), d * n_ + j);
    }
    for (size_t i = 0; i < m_; ++i) {
      double difference = 0;
      for (size_t j = 0; j < n_; ++j) difference += c_[i * n_ + j] * x[j];
      for (size_t d = 0; d < k_; ++d) difference -= a_[i * k_ + d] * bx[d];
      if (difference != 0) return false;
    }
    return true;
  }

 private:
  // From 1 to `most`.
  template <class T>
  std::vector<T> random(size_t count, uint32_t most) {
    std::vector<T> values(count);
    for (T& value : values) {
      state_ = state_ * 1664525 + 1013904223;
      value = static_cast<T>((state_ >> 16) % most + 1);
    }
    return values;
  }

  uint32_t state_ = 0;
  GemmTable::Point point_;
  size_t m_, n_, k_;
  std::vector<float> a_;
  std::vector<uint8_t> b_;
  std::vector<float> scales_, c_;
};

}  // namespace qgemm
