// Attention over whole batches, as SDPA and flash_attn_func take them. Viewing them here as the
// native call's operands saves the torch calls that would take longer than a small call's kernel.
#include <array>
#include <utility>
#include <vector>

#include "binding/attention_arguments.h"
#include "binding/dispatch.h"

namespace kernelcut::batched {
namespace {

constexpr int kTokens = 1, kHeads = 2;

// Owns the sizes and the strides of a tensor that it has pointed at them.
class Reshaped {
 public:
  // As [batch, tokens, heads, dim].
  Reshaped(Tensor& tensor, bool heads_first) : tensor_(tensor) {
    for (int dim = 0; dim < 4; ++dim) {
      const int from = heads_first && (dim == 1 || dim == 2) ? 3 - dim : dim;
      shape_[dim] = tensor.view.shape[from], strides_[dim] = tensor.view.strides[from];
    }
    tensor.view.shape = shape_.data(), tensor.view.strides = strides_.data();
  }
  Reshaped(const Reshaped&) = delete;

  // Whether the batch's stride lets it join the tokens, or the heads.
  bool joins(int dim) const {
    return shape_[0] == 1 || shape_[dim] == 1 || strides_[0] == shape_[dim] * strides_[dim];
  }

  // Leaves a batch of one.
  void join(int dim) {
    if (shape_[dim] == 1) strides_[dim] = strides_[0];
    shape_[dim] *= std::exchange(shape_[0], 1);
  }

  // As [batch * tokens, heads, dim].
  void pack() {
    join(kTokens);
    ++tensor_.view.shape, ++tensor_.view.strides, --tensor_.view.ndim;
  }

 private:
  Tensor& tensor_;
  std::array<int64_t, 4> shape_, strides_;
};

// `count` numbers on the host, in place of a tensor that the call left out.
class Ramp {
 public:
  Ramp(Tensor& absent, const Tensor& leader, int64_t count, int64_t first, int64_t step)
      : count_(count) {
    if (absent) return;
    for (int64_t i = 0; i < count; ++i) values_.push_back(first + i * step);
    absent.object = leader.object;
    absent.view = {values_.data(), {kDLCPU, 0}, 1, kInt32, &count_, &stride_, 0};
  }
  Ramp(const Ramp&) = delete;

 private:
  std::vector<int32_t> values_;
  int64_t count_, stride_ = 1;
};

bool has_plain_rows(const Tensor& tensor) {
  return tensor.dims() == 4 && !tensor.empty() && tensor.stride(-1) == 1 &&
         tensor.size(-1) % kHeadDimStep == 0;
}

bool shapes_agree(const AttentionArguments& a) {
  const Tensor &q = a.q, &k = a.k, &v = a.v, &mask = a.attn_mask;
  if (k.size(0) != q.size(0) || k.size(3) != q.size(3) || q.size(2) % k.size(2)) return false;
  for (int dim = 0; dim < 3; ++dim) {
    if (v.size(dim) != k.size(dim) || a.out.size(dim) != q.size(dim)) return false;
  }
  if (a.out.size(3) != v.size(3)) return false;
  if (!mask) return true;
  const auto broadcasts = [&](int dim, int64_t size) {
    return mask.size(dim) == 1 || mask.size(dim) == size;
  };
  return mask.dims() == 4 && broadcasts(0, q.size(0)) && broadcasts(1, q.size(2)) &&
         broadcasts(2, q.size(1)) && mask.size(3) == k.size(1) && mask.stride(3) == 1;
}

// Whether the sequences may run as more heads of one: nothing else tells them or their heads apart.
bool may_join_heads(const AttentionArguments& a) {
  const Tensor& mask = a.attn_mask;
  return !(a.cu_seqlens_q || a.key_ranges || a.s_aux || a.alibi_slopes || is_quantised(a.k)) &&
         (!mask || mask.size(0) * mask.size(1) == 1);
}

// q, k, v and out are [batch, tokens, heads, dim], or with `order` true, [batch, heads, tokens,
// dim]. On the CPU the lengths may be left out. Declines a call that takes more than a view.
py::object call(py::handle router, py::handle arguments, py::handle order) {
  AttentionArguments a(arguments);
  for (const Tensor* operand : {&a.q, &a.k, &a.v, &a.out}) {
    if (!has_plain_rows(*operand)) return use_reference();
  }
  const bool heads_first = flag_of("heads_first", order);
  Reshaped q(a.q, heads_first), k(a.k, heads_first), v(a.v, heads_first), out(a.out, heads_first);
  if (!shapes_agree(a)) return use_reference();
  if (!q.joins(kTokens) || !out.joins(kTokens)) {
    if (!may_join_heads(a)) return use_reference();
    for (Reshaped* operand : {&q, &k, &v, &out}) {
      if (!operand->joins(kHeads)) return use_reference();
      operand->join(kHeads);
    }
  }
  const int64_t batch = a.q.size(0);
  a.max_seqlen_q = a.q.size(1), a.max_seqlen_k = a.k.size(1);
  q.pack(), out.pack();
  const Ramp offsets(a.cu_seqlens_q, a.q, batch + 1, 0, a.max_seqlen_q);
  const Ramp lengths(a.seqused_k, a.q, batch, a.max_seqlen_k, 0);
  return attention::attend(router, a, py::none());
}

const Export exported("batched_attention", call);

}  // namespace
}  // namespace kernelcut::batched
