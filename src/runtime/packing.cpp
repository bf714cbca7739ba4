#include "runtime/packing.h"

#include <fmt/format.h>

namespace rlguard::ops {
namespace {

void refuse_bad_offsets(const Call& call, const at::Tensor& offsets, int64_t positions) {
  const int64_t* values = offsets.const_data_ptr<int64_t>();
  const int64_t last = offsets.numel() - 1;
  for (int64_t i = 0; i <= last; ++i) {
    if (kernels::is_good_offset(values, i, last, positions)) continue;
    call.refuse("offsets", fmt::format("rise from 0 to the {} positions", positions),
                fmt::format("offsets[{}] = {}", i, values[i]));
  }
}

}  // namespace

Job packed(const Call& call, Job job) {
  const at::Tensor offsets = call.offsets();
  if (!offsets.defined()) return job;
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
  job.unchecked_offsets = !reads_without_waiting(data);
  if (!job.unchecked_offsets && !call.is_backward())
    refuse_bad_offsets(call, job.offsets, data.numel());
  return job;
}

Job job_along(const Call& call, const Input& x, std::optional<int64_t> dim) {
  if (dim.has_value() && call.has_group())
    call.refuse("dim", "be left out when there is a group", std::to_string(*dim));
  return packed(call, {.guard = call.guard(),
                       .float64 = has_float64(x),
                       .dim = dim.value_or(-1),
                       .pooled = !dim.has_value(),
                       .by_position = !dim.has_value(),
                       .mask = call.mask(x),
                       .inputs = {x},
                       .group = call.group()});
}

}  // namespace rlguard::ops
