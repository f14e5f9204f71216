// A work-group takes a tile of the product, and each of its work-items one column of that.
#pragma once

#include <packed/weights.h>

#include <sycl/sycl.hpp>

#include "problem.h"

namespace qgemm::on_sycl {

inline sycl::queue& queue() {
  // Never freed, because the SYCL runtime may shut down before statics do.
  static sycl::queue* const shared = new sycl::queue;
  return *shared;
}

template <class Weight, int kGroup, int kRows, int kDepth>
void column_at(const Problem& p, size_t top, size_t column) {
  float sums[kRows] = {};
  for (size_t start = 0; start < p.k; start += kDepth) {
    const float scale = p.scales[group_of(start, kGroup) * p.n + column];
    for (size_t d = start; d < start + kDepth && d < p.k; ++d) {
      const float weight = scale * Weight::at(p.b, d * p.n + column);
      for (int i = 0; i < kRows && top + i < p.m; ++i) sums[i] += p.a[(top + i) * p.k + d] * weight;
    }
  }
  for (int i = 0; i < kRows && top + i < p.m; ++i) p.c[(top + i) * p.n + column] = sums[i];
}

template <class Weight, int kGroup, int kRows, int kColumns, int kDepth>
void gemm(const Problem& host) {
  const size_t m = host.m, n = host.n, k = host.k;
  sycl::buffer a(host.a, sycl::range(m * k));
  sycl::buffer b(host.b, sycl::range((k * n * Weight::kBits + 7) / 8));
  sycl::buffer scales(host.scales, sycl::range((group_of(k - 1, kGroup) + 1) * n));
  sycl::buffer c(host.c, sycl::range(m * n));  // copied back when it goes

  const sycl::range<2> items((m + kRows - 1) / kRows, (n + kColumns - 1) / kColumns * kColumns);
  queue().submit([&](sycl::handler& handler) {
    const sycl::accessor in_a(a, handler, sycl::read_only);
    const sycl::accessor in_b(b, handler, sycl::read_only);
    const sycl::accessor in_scales(scales, handler, sycl::read_only);
    const sycl::accessor out(c, handler, sycl::write_only, sycl::no_init);
    handler.parallel_for(sycl::nd_range<2>(items, {1, kColumns}), [=](sycl::nd_item<2> item) {
      const Problem p{&in_a[0], &in_b[0], &in_scales[0], &out[0], m, n, k};
      const size_t top = item.get_global_id(0) * kRows, column = item.get_global_id(1);
      if (column < n) column_at<Weight, kGroup, kRows, kDepth>(p, top, column);
    });
  });
}

}  // namespace qgemm::on_sycl
