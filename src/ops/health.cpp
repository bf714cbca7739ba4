#include "ops/health.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/where.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cstring>
#include <sstream>

namespace rlguard::ops {
namespace {

using kernels::Culprit;
using kernels::Label;

/// Stored after the values of math::Policy.
constexpr uint8_t kRaise = 3;

/// Word 0 is the operation, and word k + 1 is argument k.
std::string name_in(const Label& label, int64_t word) {
  std::istringstream names(std::string(label.names, strnlen(label.names, sizeof label.names)));
  std::string name;
  for (int64_t i = 0; i <= word; ++i) names >> name;
  return name;
}

/// The element's index in its own argument, which may be broadcast.
std::string subscript(const Label& label, int64_t argument, int64_t index) {
  const int rank = label.argument_ranks[argument];
  if (rank == 0) return "";
  if (std::max<int>(label.rank, rank) > Label::kMaxRank)
    return fmt::format(" at flat position {} of the data", index);
  int64_t coordinates[Label::kMaxRank] = {};
  for (int d = label.rank - 1; d >= 0; --d) {
    const int64_t size = std::max<int64_t>(label.sizes[d], 1);
    coordinates[d] = ((label.broadcast_dims[argument] >> d) & 1) != 0 ? 0 : index % size;
    index /= size;
  }
  std::vector<int64_t> own;
  for (int d = 0; d < rank; ++d) {
    if (((label.inserted_dims[argument] >> d) & 1) == 0) own.push_back(coordinates[d]);
  }
  return fmt::format("[{}]", fmt::join(own, ", "));
}

std::string culprit_text(const Label& label, int64_t key) {
  const int64_t argument = key % Culprit::kPerIndex / Culprit::kPerArgument;
  const char* faults[Culprit::kPerArgument] = {"", "nan", "inf", "-inf", "out of domain",
                                               "", "",    ""};
  const int64_t index = key / Culprit::kPerIndex;
  const std::string element = argument == Culprit::kOffsets ? fmt::format("offsets[{}]", index)
                                                            : name_in(label, argument + 1) +
                                                                  subscript(label, argument, index);
  return fmt::format("{} is {}", element, faults[key % Culprit::kPerArgument]);
}

}  // namespace

Label label_of(const Job& job, bool counts_rows) {
  Label label{};
  const at::Tensor& data = job.shown.defined() ? job.shown : job.data();
  label.rank = static_cast<uint8_t>(data.dim());
  label.policy = job.guard.raises ? kRaise : static_cast<uint8_t>(job.guard.policy);
  label.counts_rows = counts_rows ? 1 : 0;
  std::copy_n(data.sizes().begin(), std::min<int64_t>(data.dim(), Label::kMaxRank), label.sizes);

  std::string names(job.guard.operation);
  int argument = 0;
  const auto add = [&](const Input& input) {
    if (argument == Label::kMaxArguments) return;
    names.append(" ").append(input.name != nullptr ? input.name : "-");
    const at::Tensor& tensor = argument == 0 ? data : input.tensor;
    const int64_t rank = tensor.defined() ? tensor.dim() : 0;
    label.argument_ranks[argument] = input.per_row ? UINT8_MAX : static_cast<uint8_t>(rank);
    for (int64_t d = 0; d < std::min<int64_t>(rank, Label::kMaxRank); ++d) {
      if (tensor.size(d) == 1) label.broadcast_dims[argument] |= 1 << d;
    }
    label.inserted_dims[argument++] = input.inserted_dims;
  };
  std::ranges::for_each(job.inputs, add);
  std::ranges::for_each(job.row_inputs, add);
  names.copy(label.names, sizeof label.names);
  return label;
}

at::Tensor add_healths(const at::Tensor& earlier, const at::Tensor& later) {
  TORCH_CHECK_VALUE(earlier.device() == later.device(),
                    "Health: both terms of a sum must be on one device, but got ", earlier.device(),
                    " and ", later.device());
  // The sum speaks for the first term with a bad value, or else the first that saturated.
  const auto gravity = [](const at::Tensor& record) {
    return at::where(record[kernels::kBad].gt(0), 2, record[kernels::kSaturated].clamp_max(1));
  };
  const at::Tensor rest = at::where(gravity(later).gt(gravity(earlier)), later, earlier);
  return at::cat({earlier.slice(0, 0, kernels::kCulprit).add(later.slice(0, 0, kernels::kCulprit)),
                  rest.slice(0, kernels::kCulprit)});
}

std::string describe(const at::Tensor& health) {
  const at::Tensor host = health.cpu().contiguous();
  const int64_t* words = host.const_data_ptr<int64_t>();
  Label label{};
  std::memcpy(&label, words + kernels::kLabel, sizeof label);
  const int64_t kept = words[kernels::kKept];
  const int64_t used = words[kernels::kUsed];
  const int64_t bad = words[kernels::kBad];
  const int64_t saturated = words[kernels::kSaturated];
  const char* unit = label.counts_rows != 0 ? "rows" : "kept positions";

  std::string text = name_in(label, 0) + ": ";
  if (bad == 0) {
    text +=
        fmt::format("{}; {} of {} {} used", saturated == 0 ? "ok" : "overflow", used, kept, unit);
  } else if (label.policy == kRaise) {
    // The Python package knows this error by its last words.
    return text + fmt::format("{}; {} of {} {} bad, and on_nonfinite is 'raise'",
                              culprit_text(label, words[kernels::kCulprit]), bad, kept, unit);
  } else {
    const bool propagated = label.policy == static_cast<uint8_t>(math::Policy::kPropagate);
    text += fmt::format("{}; {} of {} {} {}", culprit_text(label, words[kernels::kCulprit]),
                        kept - used, kept, unit, propagated ? "propagated" : "skipped");
  }
  if (words[kernels::kClamped] > 0) text += fmt::format(", {} clamped", words[kernels::kClamped]);
  if (saturated > 0) text += fmt::format(", {} saturated", saturated);
  return text;
}

}  // namespace rlguard::ops
