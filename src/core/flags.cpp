#include "core/flags.h"

#include <fmt/format.h>

#include "backends/common/flags.h"
#include "core/lowering.h"
#include "core/services.h"

namespace rlguard::ops {

using kernels::Culprit;

at::Tensor non_flags(const at::Tensor& flags) {
  const at::Tensor negative = flags.lt(0);
  // The fraction of an infinity is NaN.
  return flags.is_floating_point() ? negative.logical_or(flags.frac().ne(0)) : negative;
}

at::Tensor own_elements(const at::Tensor& tensor) {
  at::Tensor own = tensor;
  for (int64_t d = 0; d < own.dim(); ++d) {
    if (own.stride(d) == 0 && own.size(d) > 1) own = own.narrow(d, 0, 1);
  }
  return own.contiguous();
}

const char* flags_rule(int argument) {
  switch (argument) {
    case Culprit::kMask:
      return "mask must hold 0 to drop a position and a positive whole number to keep it (pass "
             "`mask == 0` for an additive attention mask, and `labels != -100` for labels; weights "
             "are no mask)";
    case Culprit::kDone:
      return "done must hold 0, or a positive whole number where an episode ends (pass a bool "
             "tensor)";
    case Culprit::kTerminated:
      return "terminated must hold 0, or a positive whole number where an episode ends (pass a "
             "bool "
             "tensor)";
    default:
      return "next_values must be given when a step is done but not terminated (pass the value of "
             "the observation that follows each step, which at a time limit is the episode's last)";
  }
}

void refuse_non_flags(std::string_view operation, const at::Tensor& flags, int argument) {
  const at::Tensor own = own_elements(flags).cpu();
  TorchServices services(at::kCPU);
  if (kernels::are_flags({const_cast<void*>(own.const_data_ptr()), own.numel(), dtype_of(own)},
                         services))
    return;
  const std::string came =
      argument == Culprit::kTimeLimit
          ? "none"
          : fmt::format("{}", own.masked_select(non_flags(own))[0].item<double>());
  C10_THROW_ERROR(ValueError,
                  fmt::format("{}: {}, but got {}", operation, flags_rule(argument), came));
}

}  // namespace rlguard::ops
