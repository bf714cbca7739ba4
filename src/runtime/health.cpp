#include "runtime/health.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <bit>
#include <cstring>
#include <sstream>

#include "core/flags.h"
#include "runtime/run.h"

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
  const int64_t argument = Culprit::argument_of(key);
  const char* faults[Culprit::kPerArgument] = {"", "nan", "inf", "-inf", "out of domain",
                                               "", "",    ""};
  const int64_t index = key / Culprit::kPerIndex;
  const std::string origin = label.origin > 0 ? fmt::format(" on rank {}", label.origin - 1) : "";
  if (argument > Culprit::kOffsets) {
    return fmt::format("{}, so the whole batch{} was masked out",
                       flags_rule(static_cast<int>(argument)), origin);
  }
  const std::string element = argument == Culprit::kOffsets ? fmt::format("offsets[{}]", index)
                                                            : name_in(label, argument + 1) +
                                                                  subscript(label, argument, index);
  return fmt::format("{} is {}{}", element, faults[key % Culprit::kPerArgument], origin);
}

/// False once a health's words have been written to, or added up as plain numbers.
bool is_intact(const Label& label, const int64_t* words) {
  const int64_t key = words[kernels::kCulprit], fault = key % Culprit::kPerArgument;
  const bool has_culprit = key >= 0 && Culprit::argument_of(key) < Culprit::kArguments &&
                           fault >= math::kIsNan && fault <= math::kOutOfDomain;
  const std::string operation = name_in(label, 0);
  const auto in_a_name = [](unsigned char c) { return std::isalnum(c) != 0 || c == '_'; };
  return std::ranges::all_of(operation, in_a_name) &&
         (words[kernels::kBad] == 0 || (has_culprit && !operation.empty()));
}

void set_shape(Label& label, const at::Tensor& data) {
  label.rank = static_cast<uint8_t>(data.dim());
  std::copy_n(data.sizes().begin(), std::min<int64_t>(data.dim(), Label::kMaxRank), label.sizes);
}

/// The sum speaks for the first row with a bad value, or else that saturated, or else that has a
/// label.
at::Tensor add_rows(const at::Tensor& records) {
  const auto has = [&](int word) { return records.select(1, word).ne(0).to(at::kLong); };
  const at::Tensor gravity =
      at::where(has(kernels::kBad).gt(0), 3, has(kernels::kSaturated).add(has(kernels::kLabel)));
  const at::Tensor speaker = records.index_select(0, gravity.argmax().unsqueeze(0))[0];
  return at::cat(
      {records.slice(1, 0, kernels::kCulprit).sum(0), speaker.slice(0, kernels::kCulprit)});
}

}  // namespace

Label label_of(const Job& job, bool counts_rows) {
  Label label{};
  const at::Tensor& data = job.shown.defined() ? job.shown : job.data();
  set_shape(label, data);
  if (job.shared_length && data.dim() <= Label::kMaxRank)
    label.sizes[data.dim() - 1] = *job.shared_length;
  label.policy = job.guard.raises ? kRaise : static_cast<uint8_t>(job.guard.policy);
  label.unit = counts_rows ? Label::kRows : Label::kPositions;

  std::string names(job.guard.operation);
  int argument = 0;
  const auto add = [&](const Input& input) {
    if (argument == Label::kMaxArguments) return;
    names.append(" ").append(input.name != nullptr ? input.name : "-");
    const at::Tensor& tensor = argument == 0 ? data : input.tensor;
    const int64_t rank = tensor.defined() ? tensor.dim() : 0;
    label.argument_ranks[argument] = input.per_row ? UINT8_MAX : static_cast<uint8_t>(rank);
    for (int64_t d = 0; d < std::min<int64_t>(rank, Label::kMaxRank); ++d) {
      if (tensor.size(d) == 1 && argument > 0) label.broadcast_dims[argument] |= 1 << d;
    }
    label.inserted_dims[argument++] = input.inserted_dims;
  };
  std::ranges::for_each(job.inputs, add);
  std::ranges::for_each(job.row_inputs, add);
  names.copy(label.names, sizeof label.names);
  return label;
}

Label label_of(std::string_view operation, std::string name, const at::Tensor& tensor,
               bool raises) {
  Label label{};
  set_shape(label, tensor);
  label.argument_ranks[0] = label.rank;
  label.policy = raises ? kRaise : 0;
  label.unit = Label::kElements;
  std::ranges::replace_if(name, [](unsigned char c) { return c <= ' '; }, '_');
  // The end of a long name says the most. It is cut between the characters of UTF-8.
  if (const size_t room = sizeof label.names - operation.size() - 1; name.size() > room) {
    size_t start = name.size() - room + 3;
    while (start < name.size() && (name[start] & 0xc0) == 0x80) ++start;
    name = "..." + name.substr(start);
  }
  fmt::format("{} {}", operation, name).copy(label.names, sizeof label.names);
  return label;
}

at::Tensor label_table(size_t count, const std::function<Label(size_t)>& label, at::Device device) {
  const at::Tensor table =
      at::zeros({static_cast<int64_t>(count), kernels::kLabelWords}, at::kLong);
  auto* labels = static_cast<Label*>(table.mutable_data_ptr());
  for (size_t k = 0; k < count; ++k) labels[k] = label(k);
  return sent(table, device);
}

at::Tensor pick_label(const at::Tensor& chosen, size_t count,
                      const std::function<Label(size_t)>& label) {
  if (!reads_without_waiting(chosen)) {
    return label_table(count, label, chosen.device()).index_select(0, chosen)[0];
  }
  return label_table(1, [&](size_t) { return label(chosen.item<int64_t>()); }, chosen.device())[0];
}

at::Tensor list_health(const Magnitudes& found, int64_t elements,
                       const std::function<Label(size_t)>& label) {
  const at::Tensor bad = found.bad();
  const at::Tensor first = bad.clamp_max(1).argmax().view({1});
  const at::Tensor culprit = found.counts.index_select(1, first).view({-1});
  const at::Tensor key = culprit[Magnitudes::kFirstFaultIndex]
                             .mul(Culprit::kPerIndex)
                             .add(culprit[Magnitudes::kFirstFault]);
  at::Tensor health = empty_health(bad.device());
  health.slice(0, kernels::kKept, kernels::kUsed + 1).fill_(elements);
  health[kernels::kUsed].sub_(health[kernels::kBad].copy_(bad.sum()));
  health.slice(0, kernels::kNanCount, kernels::kNegInfCount + 1).copy_(found.faults().sum(1));
  health[kernels::kCulprit].copy_(key.masked_fill(health[kernels::kBad].eq(0), Culprit::kNone));
  health.slice(0, kernels::kLabel).copy_(pick_label(first, bad.numel(), label));
  return health;
}

std::string argument_name(const Label& label) { return name_in(label, 1); }

std::string element_name(const Label& label, int64_t index) {
  return argument_name(label) + subscript(label, 0, index);
}

at::Tensor empty_health(at::Device device) {
  at::Tensor health =
      at::zeros({kernels::kHealthWords}, at::TensorOptions(device).dtype(at::kLong));
  health[kernels::kCulprit].fill_(Culprit::kNone);
  return health;
}

at::Tensor merge_ranks_healths(const at::Tensor& records) {
  static_assert(std::endian::native == std::endian::little &&
                offsetof(Label, origin) == sizeof(Label) - 4);
  constexpr int64_t kOrigin = int64_t{1} << 32;
  const at::Tensor marked = records.clone();
  const at::Tensor last = marked.select(1, -1);
  last.add_(at::arange(1, records.size(0) + 1, records.options()).mul(last.lt(kOrigin)), kOrigin);
  return add_rows(marked);
}

at::Tensor health_across(const Group& group, const at::Tensor& own) {
  return group.name().has_value() ? merge_ranks_healths(group.gather(own)) : own;
}

at::Tensor sum_healths(const std::vector<at::Tensor>& healths) {
  return add_rows(at::stack(healths));
}

at::Tensor add_healths(const at::Tensor& earlier, const at::Tensor& later) {
  TORCH_CHECK_VALUE(earlier.device() == later.device(),
                    "Health: both terms of a sum must be on one device, but got ", earlier.device(),
                    " and ", later.device());
  return sum_healths({earlier, later});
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
  const char* unit = label.unit == Label::kPositions ? "kept positions"
                     : label.unit == Label::kRows    ? "rows"
                                                     : "elements";
  if (!is_intact(label, words)) {
    return fmt::format(
        "{} of {} bad, {} saturated; the culprit is lost, since this health was altered. "
        "Add healths with +, and across ranks with merge_across",
        bad, kept, saturated);
  }
  if (label.names[0] == 0) return "ok; nothing seen";

  std::string text = name_in(label, 0) + ": ";
  if (bad == 0) {
    text +=
        fmt::format("{}; {} of {} {} used", saturated == 0 ? "ok" : "overflow", used, kept, unit);
  } else if (label.policy == kRaise) {
    return text + fmt::format("{}; {} of {} {} bad, and on_nonfinite is 'raise'",
                              culprit_text(label, words[kernels::kCulprit]), bad, kept, unit);
  } else if (label.unit == Label::kElements) {
    text += fmt::format("{}; {} of {} {} bad", culprit_text(label, words[kernels::kCulprit]), bad,
                        kept, unit);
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
