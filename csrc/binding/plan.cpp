// The call that plans a step.
#include "binding/attention_arguments.h"
#include "binding/dispatch.h"
#include "binding/overlap.h"
#include "binding/views.h"
#include "plan_step_call.h"

namespace kernelcut::plan {
namespace {

// What a plan must save to be worth its further partial results.
constexpr int64_t kLeastBytesOnGpu = 32 << 20, kLeastBytesOnCpu = 64 << 10;

int bounded(int64_t count) { return count < 0 || count > kUnbounded ? kUnbounded : count; }

PlanParams checked(const PlanStepArguments& a) {
  const Tensor& lengths = a.cache_seqlens;
  if (lengths.dims() != 1) reject(lengths, "have shape [batch]");
  PlanParams p{};
  p.batch = checked_size(lengths, 0);
  p.seqused_k = indices_of(lengths, lengths);
  if (a.block_table.dims() != 2 || a.block_table.size(0) != p.batch) {
    reject(a.block_table, "have shape [", p.batch, ", pages for each sequence]");
  }
  p.block_table = indices_of(a.block_table, lengths);
  p.table_stride = a.block_table.stride(0);
  p.table_width = checked_size(a.block_table, 1);
  if (a.cu_seqlens_q) {
    if (a.cu_seqlens_q.dims() != 1 || a.cu_seqlens_q.size(0) != p.batch + 1) {
      reject(a.cu_seqlens_q, "have shape [", p.batch + 1, "]");
    }
    p.cu_seqlens_q = indices_of(a.cu_seqlens_q, lengths);
  } else if (bounded(a.max_seqlen_q) * int64_t{p.batch} >= kUnbounded) {
    fail("max_seqlen_q must give the batch under ", kUnbounded, " tokens; got ", a.max_seqlen_q);
  }
  if (a.page_size < 1) fail("page_size must be at least 1; got ", a.page_size);
  if (a.group < 1 || a.key_bytes < 1) fail("group and key_bytes must be at least 1");

  const int64_t words = StepPlan::bytes(p.batch) / sizeof(int32_t);
  if (a.out.dims() != 1 || a.out.size(0) < words) {
    reject(a.out, "have shape [", words, "] or more, for a batch of ", p.batch);
  }
  p.plan = StepPlan::at(const_cast<int32_t*>(indices_of(a.out, lengths)), p.batch);
  for (const Tensor* input : {&lengths, &a.block_table, &a.cu_seqlens_q}) {
    require_apart(a.out, *input);
  }
  p.queries = bounded(a.max_seqlen_q), p.page_size = bounded(a.page_size);
  p.most_queries = p.batch <= kMostPlannedSequences ? sharing_queries(bounded(a.group)) : 0;
  p.window_left = bounded(a.window_size.left);
  p.least_saved_keys = (lengths.on_cpu() ? kLeastBytesOnCpu : kLeastBytesOnGpu) / a.key_bytes;
  return p;
}

py::object call(py::handle router, py::handle arguments) {
  const PlanStepArguments a(arguments);
  const PlanParams p = checked(a);
  const auto* kernel = route<PlanTable>(router, a.out, {PlanTable::Op::kPlan}, 0, Need::kOptional);
  if (!kernel) return use_reference();
  Launches launches(a.out);
  launches.run(*kernel, p);
  return py::none();
}

const Export exported("plan_step", call);

}  // namespace
}  // namespace kernelcut::plan
