// An overlap is a solution of: the sum of count x step over all dims is a given number of bytes.
#include "binding/overlap.h"

#include <algorithm>

namespace kernelcut {
namespace {

int element_bytes(const Tensor& tensor) { return tensor.view.dtype.bits / 8; }

// From its first byte to its last.
int64_t reach(const Tensor& tensor) {
  int64_t elements = 1;
  for (int dim = 0; dim < tensor.dims(); ++dim) {
    elements += (tensor.size(dim) - 1) * tensor.stride(dim);
  }
  return elements * element_bytes(tensor) - 1;
}

// Steps, largest first, each of which may be taken from 0 to `most` times.
class Steps {
 public:
  void add(int64_t step, int64_t most) {
    if (step == 0 || most == 0) return;
    total_ += step * most;
    int at = 0;
    while (at < count_ && terms_[at].step > step) ++at;
    if (at < count_ && terms_[at].step == step) {
      terms_[at].most += most;
    } else if (count_ < kMostTerms) {
      std::copy_backward(terms_ + at, terms_ + count_, terms_ + count_ + 1);
      terms_[at] = {step, most};
      ++count_;
    }
  }

  bool add_up_to(int64_t sum) { return search(0, sum, total_); }

 private:
  static constexpr int kMostTerms = 16;  // no op takes a tensor of more than 5 dims

  // Views of one buffer leave one or two counts to try for each step. A layout that needs more
  // tries than the budget is taken to overlap.
  bool search(int at, int64_t sum, int64_t left) {
    if (sum < 0 || sum > left) return false;
    if (at == count_ || --budget_ < 0) return true;
    const auto [step, most] = terms_[at];
    left -= step * most;
    for (int64_t n = std::min(most, sum / step); n >= 0 && sum - n * step <= left; --n) {
      if (search(at + 1, sum - n * step, left)) return true;
    }
    return false;
  }

  struct Term {
    int64_t step, most;
  } terms_[kMostTerms];
  int count_ = 0, budget_ = 1 << 20;
  int64_t total_ = 0;
};

}  // namespace

bool overlap(const Tensor& a, const Tensor& b) {
  if (!a || !b || !(a.view.device == b.view.device)) return false;
  // Counted from a's first byte forwards, and from b's last byte backwards.
  const int64_t span = static_cast<char*>(b.data()) - static_cast<char*>(a.data()) + reach(b);
  if (span < 0 || span > reach(a) + reach(b) || a.empty() || b.empty()) return false;
  Steps steps;
  for (const Tensor* tensor : {&a, &b}) {
    steps.add(1, element_bytes(*tensor) - 1);
    for (int dim = 0; dim < tensor->dims(); ++dim) {
      steps.add(tensor->stride(dim) * element_bytes(*tensor), tensor->size(dim) - 1);
    }
  }
  return steps.add_up_to(span);
}

bool overlaps_itself(const Tensor& tensor) {
  if (!tensor || tensor.empty() || tensor.is_contiguous()) return false;
  // Two elements first differ in some dim, by 1 or more. Each later dim may differ either way.
  for (int first = 0; first < tensor.dims(); ++first) {
    if (tensor.size(first) == 1) continue;
    Steps steps;
    steps.add(tensor.stride(first), tensor.size(first) - 2);
    int64_t sum = -tensor.stride(first);
    for (int dim = first + 1; dim < tensor.dims(); ++dim) {
      steps.add(tensor.stride(dim), 2 * (tensor.size(dim) - 1));
      sum += tensor.stride(dim) * (tensor.size(dim) - 1);
    }
    if (steps.add_up_to(sum)) return true;
  }
  return false;
}

}  // namespace kernelcut
