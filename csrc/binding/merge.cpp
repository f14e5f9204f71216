// The three calls that the merge kernel serves: two states, a stack, and one term of a stack.
#include "binding/dispatch.h"
#include "binding/element_rows.h"
#include "correct_attn_out_call.h"
#include "merge_attn_states_call.h"
#include "merge_states_call.h"

namespace kernelcut::merge {
namespace {

// Which dimension of an LSE is which. A tensor of one state has kAbsent for the states.
struct LseLayout {
  static constexpr int kAbsent = -1;

  int states, tokens, heads;
  const char* text;
};

constexpr LseLayout kHeadMajor{LseLayout::kAbsent, 1, 0, "[heads, tokens]"};
constexpr LseLayout kTokenMajor{LseLayout::kAbsent, 0, 1, "[tokens, heads]"};
constexpr LseLayout kStacked{1, 0, 2, "[tokens, states, heads]"};
constexpr LseLayout kGathered{0, 1, 2, "[ranks, tokens, heads]"};

// Collects one call's parameters. Every tensor must agree with `leader`, an input's output.
class Call {
 public:
  MergeParams p{};

  Call(const Tensor& leader, bool lse_base2) : leader_(leader) {
    p.input_type = p.merged_type = element_type(leader);
    if (is_quantised(p.input_type)) {
      reject<TypeError>(leader, "be torch.float32, torch.float16 or torch.bfloat16");
    }
    p.tokens = p.tokens_with_first = checked_size(leader, 0);
    p.heads = checked_size(leader, -2);
    p.head_dim = checked_size(leader, -1);
    if (p.head_dim == 0) reject(leader, "have a head dim of at least 1");
    p.sole_term = -1;
    p.lse_base2 = lse_base2;
    p.wide_packets = true;
  }

  // Takes [tokens, heads, dim], or the leader's own [tokens, states, heads, dim].
  TensorView outputs(const Tensor& tensor) {
    require_same_device(tensor, leader_);
    if (tensor.object != leader_.object && !has_shape(tensor, {p.tokens, p.heads, p.head_dim})) {
      reject(tensor, "have the shape of ", leader_.name, " (", leader_, ")");
    }
    require_dense_rows(tensor);
    p.wide_packets &= suits_wide_packets(tensor);
    const int64_t state_stride = tensor.dims() == 4 ? tensor.stride(1) : 0;
    return {tensor.data(), state_stride, tensor.stride(0), tensor.stride(-2)};
  }

  TensorView lses(const Tensor& tensor, LseLayout layout) const {
    if (!(tensor.view.dtype == kFloat32)) reject<TypeError>(tensor, "be torch.float32");
    require_same_device(tensor, leader_);
    const bool stacked = layout.states != LseLayout::kAbsent;
    if (tensor.dims() != 2 + stacked || tensor.size(layout.tokens) != p.tokens ||
        tensor.size(layout.heads) != p.heads ||
        (leader_.dims() == 4 && stacked && tensor.size(layout.states) != leader_.size(1))) {
      reject(tensor, "have shape ", layout.text, " to match ", leader_.name, " (", leader_, ")");
    }
    return {tensor.data(), stacked ? tensor.stride(layout.states) : 0, tensor.stride(layout.tokens),
            tensor.stride(layout.heads)};
  }

  void set_stack(StateStack stack) {
    p.first = p.rest = stack;
    if (p.tokens == 0 || p.heads == 0 || p.states < 2) return;
    p.rest.out.data =
        static_cast<char*>(stack.out.data) + stack.out.page_stride * bytes_of(p.input_type);
    p.rest.lse.data = stack.lse.row<float>(1, 0, 0);
  }

  py::object new_lse() {
    const py::object lse = Torch::get().new_empty(leader_, {p.tokens, p.heads}, DType::kFP32);
    p.merged.lse = lses(Torch::get().borrow("lse", lse), kTokenMajor);
    return lse;
  }

  py::object run(py::handle router, py::object result, unsigned features = 0) const {
    const auto* kernel = route<MergeTable>(router, leader_, {MergeTable::Op::kMerge}, features);
    if (!kernel) return use_reference();
    {
      Launches launches(leader_);
      if (p.tokens > 0 && p.heads > 0) launches.run(*kernel, p);
    }
    return result;
  }

 private:
  static constexpr DLDataType kFloat32{kDLFloat, 32, 1};

  const Tensor& leader_;
};

// A result may take an input's place, but only element for element.
void require_apart_or_same(const Tensor& result, const Tensor& input) {
  if (!overlap(result, input)) return;
  bool same = result.data() == input.data() && result.view.dtype == input.view.dtype;
  for (int dim = 0; dim < result.dims(); ++dim) same &= result.stride(dim) == input.stride(dim);
  if (!same) reject(result, "be ", input.name, " itself, or share no memory with it");
}

const float* output_scale_of(const Tensor& scale, const Tensor& output, const Tensor& input) {
  if (!is_fp8(element_type(output))) {
    require_same_dtype(output, input);
    if (scale) reject(output, "be FP8 when ", scale.name, " is given");
    return nullptr;
  }
  if (!scale) fail(scale.name, " must be a tensor when output is FP8 (", output, "); got None");
  if (element_type(scale) != DType::kFP32) reject<TypeError>(scale, "be torch.float32");
  require_same_device(scale, output);
  for (int dim = 0; dim < scale.dims(); ++dim) {
    if (scale.size(dim) != 1) reject(scale, "have one element");
  }
  return static_cast<const float*>(scale.data());
}

py::object pair(py::handle router, py::handle arguments) {
  const MergeAttnStatesArguments a(arguments);
  const Tensor& output = a.output;
  const Tensor outs[] = {a.prefix_output, a.suffix_output}, lses[] = {a.prefix_lse, a.suffix_lse};
  if (outs[0].dims() != 3) reject(outs[0], "have shape [tokens, heads, head dim]");
  Call call(outs[0], a.lse_base);
  MergeParams& p = call.p;
  require_same_dtype(outs[1], outs[0]);
  p.states = 2;
  p.first = {call.outputs(outs[0]), call.lses(lses[0], kHeadMajor)};
  p.rest = {call.outputs(outs[1]), call.lses(lses[1], kHeadMajor)};
  p.tokens_with_first =
      std::min<int64_t>(a.prefill_tokens_with_context.value_or(p.tokens), p.tokens);

  p.merged.out = call.outputs(output);
  p.merged_type = element_type(output);
  p.merged_scale = output_scale_of(a.output_scale, output, outs[0]);
  require_separate_rows(output);
  for (const Tensor& input : outs) require_apart_or_same(output, input);
  if (const Tensor& lse = a.output_lse) {
    p.merged.lse = call.lses(lse, kHeadMajor);
    require_separate_rows(lse);
    for (const Tensor& input : lses) require_apart_or_same(lse, input);
  }
  return call.run(router, py::none(), a.features<MergeTable>());
}

py::object stack(py::handle router, py::handle arguments) {
  const Torch& torch = Torch::get();
  const MergeStatesArguments a(arguments);
  const Tensor& outs = a.v;
  if (outs.dims() != 4) reject(outs, "have shape [tokens, states, heads, head dim]");
  Call call(outs, a.lse_base);
  MergeParams& p = call.p;
  p.states = checked_size(outs, 1);
  call.set_stack({call.outputs(outs), call.lses(a.s, kStacked)});
  const py::object out =
      torch.new_empty(outs, {p.tokens, p.heads, p.head_dim}, torch.dtype_of(outs));
  p.merged.out = call.outputs(torch.borrow("out", out));
  return call.run(router, py::make_tuple(out, call.new_lse()));
}

py::object term(py::handle router, py::handle arguments) {
  const CorrectAttnOutArguments a(arguments);
  const Tensor &out = a.out, &lses = a.lses;
  if (out.dims() != 3) reject(out, "have shape [tokens, heads, head dim]");
  Call call(out, a.lse_base);
  MergeParams& p = call.p;
  const StateStack states{call.outputs(out), call.lses(lses, kGathered)};
  require_separate_rows(out);
  p.states = checked_size(lses, 0);
  const int64_t rank = a.cp_rank;
  if (rank >= p.states) fail("cp_rank must be below the ", p.states, " ranks of lses; got ", rank);
  p.sole_term = static_cast<int>(rank);
  call.set_stack(states);
  p.merged.out = states.out;
  return call.run(router, call.new_lse());
}

const Export exports[] = {
    {"merge_attn_states", pair},
    {"merge_states", stack},
    {"correct_attn_out", term},
};

}  // namespace
}  // namespace kernelcut::merge
