#include "generated/screen.h"
#include "rlguard/math/formulas/screen.h"
#include "runtime/packing.h"

namespace rlguard::ops {
namespace {

constexpr const char* kNames[math::Screen::kInputs] = {"tensors[0]", "tensors[1]", "tensors[2]",
                                                       "tensors[3]", "tensors[4]", "tensors[5]",
                                                       "tensors[6]", "tensors[7]"};

}  // namespace

Tensors forward(const ScreenCall& call) {
  const at::TensorList given = call.tensors;
  if (given.empty() || given.size() > std::size(kNames))
    call.refuse("tensors", "be a list of 1 to 8", "a list of " + std::to_string(given.size()));
  const Input first = call.tensor(kNames[0], Kinds::kNumeric, given[0]);
  Job job{.guard = call.guard(), .by_position = true, .mask = call.mask(first), .inputs = {first}};
  for (size_t k = 1; k < given.size(); ++k) {
    job.inputs.push_back(
        call.per_token_or_row(call.tensor(kNames[k], Kinds::kNumeric, given[k]), first));
  }
  job.float64 = has_float64(job.inputs);
  job.valid = per_position(first.tensor, at::kBool);
  return {job.valid, run<math::Screen>(packed(call, job))};
}

}  // namespace rlguard::ops
