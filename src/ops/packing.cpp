#include "ops/packing.h"

#include <ATen/ops/where.h>
#include <fmt/format.h>

namespace rlguard::ops {
namespace {

void refuse_bad_offsets(const Call& call, const at::Tensor& offsets, int64_t positions) {
  const int64_t* values = offsets.const_data_ptr<int64_t>();
  const int64_t last = offsets.numel() - 1;
  for (int64_t i = 0; i <= last; ++i) {
    const bool in_order = i == 0 ? values[i] == 0 : values[i] >= values[i - 1];
    if (in_order && (i == last ? values[i] == positions : values[i] <= positions)) continue;
    call.refuse("offsets", fmt::format("rise from 0 to the {} positions", positions),
                fmt::format("offsets[{}] = {}", i, values[i]));
  }
}

/// The same test on the device. A bad batch becomes one masked-out row and some empty ones.
void flag_bad_offsets(Job& job, int64_t positions) {
  const at::Tensor given = job.offsets;
  const int64_t last = given.numel() - 1;
  const at::Tensor good = given.ge(given.roll(1)).logical_and(given.le(positions));
  good[0].copy_(given[0].eq(0));
  good[last].logical_and_(given[last].eq(positions));
  const at::Tensor all_good = good.all();
  job.offsets = at::where(all_good, given, positions);
  job.offsets[0].zero_();
  job.mask = job.mask.defined() ? job.mask.ne(0).logical_and(all_good) : all_good.view({1});
  if (!job.guard.reports) return;

  // Any formula whose domain is the negative numbers can count and name the bad ones.
  job.earlier_health = run<math::Log1mexp<false>>(
      {.guard = job.guard, .inputs = {{good.to(at::kFloat).neg(), "offsets"}}});
  job.earlier_health.slice(0, kernels::kKept, kernels::kBad).zero_();
  job.earlier_health[kernels::kEmptyRows].zero_();
}

}  // namespace

Job packed(const Call& call, Job job) {
  if (call["offsets"].isNone()) return job;
  const at::Tensor offsets = call.tensor("offsets", Kinds::kInteger).tensor;
  const at::Tensor& data = job.data();
  if (data.dim() != 1)
    call.refuse(job.inputs[0].name, "be flat when there are offsets", "shape " + shape_text(data));
  if (offsets.dim() != 1 || offsets.sym_size(0) < 1 ||
      (offsets.sym_size(0) == 1 && data.sym_size(0) != 0)) {
    call.refuse("offsets", "hold the start of each row and then the end of the last",
                "shape " + shape_text(offsets));
  }
  job.offsets = offsets;
  if (data.is_meta()) return job;
  job.offsets = offsets.to(at::kLong).contiguous();
  if (reads_without_waiting(data)) {
    refuse_bad_offsets(call, job.offsets, data.numel());
  } else {
    flag_bad_offsets(job, data.numel());
  }
  return job;
}

}  // namespace rlguard::ops
