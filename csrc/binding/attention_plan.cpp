// Takes the plan of an attention call, and where the host may read it, checks that it is the
// batch's.
#include <algorithm>

#include "binding/attention_arguments.h"
#include "binding/dispatch.h"
#include "common/plan/sharing.h"

namespace kernelcut {
namespace {

template <class... Words>
[[noreturn]] void refuse_plan(const Words&... why) {
  fail("scheduler_metadata must be what get_scheduler_metadata gave for this batch; ", why...);
}

bool could_be_plan(const Tensor& plan, const AttentionArguments& a, const AttentionParams& p) {
  const DLDevice own = plan.view.device, wanted = a.q.view.device;
  return p.block_table && plan.view.dtype == kInt32 && plan.dims() == 1 && plan.stride(0) == 1 &&
         own.device_type == wanted.device_type && own.device_id == wanted.device_id &&
         plan.size(0) * sizeof(int32_t) >= StepPlan::bytes(p.batch);
}

void check_planned_sequences(const AttentionParams& p, const StepPlan& plan) {
  for (int i = 0; i < p.batch; ++i) {
    const PlannedSequence& was = plan.sequences[i];
    const Sequence s = load_sequence(p, i);
    if (s.q_len != was.queries || s.k_len < was.keys) {
      refuse_plan("sequence ", i, " had ", was.queries, " queries and ", was.keys,
                  " keys, and has ", s.q_len, " and ", s.k_len);
    }
    if (s.q_start != was.first_token) refuse_plan("sequence ", i, " had other rows of q");
    if (page_mark(p.block_table + i * p.table_stride, was.keys, p.page_size) != was.page_mark) {
      refuse_plan("sequence ", i, " had other pages");
    }
  }
}

void check_planned_runs(const AttentionParams& p, const StepPlan& plan) {
  for (const SharedRun* run = plan.runs; run != plan.runs + plan.header->runs; ++run) {
    const auto row = [&](int sequence) { return p.block_table + sequence * p.table_stride; };
    const int first = run->begin / p.page_size, end = ceil_div(run->end, p.page_size);
    for (int member = 0; member < run->members; ++member) {
      const int own = plan.members[run->first_member + member].sequence;
      if (std::equal(row(own) + first, row(own) + end, row(run->leader) + first)) continue;
      refuse_plan("sequences ", run->leader, " and ", own, " no longer share keys ", run->begin,
                  " to ", run->end);
    }
  }
}

}  // namespace

void take_plan(const AttentionArguments& a, AttentionParams& p) {
  const Tensor& plan = a.scheduler_metadata;
  // Rows that share keys sum in another order, and a lone or short sequence has nothing to share.
  if (plan && could_be_plan(plan, a, p) && p.num_splits != 1 && p.batch > 1 &&
      a.max_seqlen_k > kRunStep && !a.indices && p.batch <= kMostPlannedSequences &&
      sharing_queries(p.group()) > 0) {
    p.plan = StepPlan::at(plan.data(), p.batch);
  }
}

void check_plan(const AttentionArguments& a, const AttentionParams& on_host) {
  const Tensor& given = a.scheduler_metadata;
  if (!given || given.empty()) return;
  HostCopies copies;
  const bool has_header = given.view.dtype == kInt32 && given.dims() == 1 && given.stride(0) == 1 &&
                          given.size(0) * sizeof(int32_t) >= sizeof(PlanHeader);
  void* const words = has_header ? copies(given).data() : nullptr;
  const StepPlan plan = words ? StepPlan::at(words, on_host.batch) : StepPlan{};
  // What another library made is a hint, and a cleared buffer holds no plan.
  if (!words || plan.header->magic != PlanHeader::kMagic) return;
  if (plan.header->batch != on_host.batch) {
    refuse_plan("it had ", plan.header->batch, " sequences, and has ", on_host.batch);
  }
  if (!could_be_plan(given, a, on_host)) {
    refuse_plan("it needs the block table, the device of q, and all of its tensor");
  }
  if (plan.header->page_size != on_host.page_size) {
    refuse_plan("it had pages of ", plan.header->page_size, " keys, and has ", on_host.page_size);
  }
  check_planned_sequences(on_host, plan);
  check_planned_runs(on_host, plan);
}

}  // namespace kernelcut
