#include "runtime/call.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "core/flags.h"
#include "rlguard/math/logits.h"
#include "runtime/faults.h"

namespace rlguard::ops {
namespace {

bool is_of(at::ScalarType dtype, Kinds kinds) {
  const bool floating =
      dtype == at::kFloat || dtype == at::kDouble || dtype == at::kHalf || dtype == at::kBFloat16;
  const bool integer = dtype == at::kLong || dtype == at::kInt || dtype == at::kShort ||
                       dtype == at::kChar || dtype == at::kByte;
  if (kinds == Kinds::kNumeric) return floating || integer || dtype == at::kBool;
  return kinds == Kinds::kFloating ? floating : integer;
}

const char* text_of(Kinds kinds) {
  if (kinds == Kinds::kNumeric) return "be a bool, integer or floating tensor";
  return kinds == Kinds::kFloating ? "be a float16, bfloat16, float32 or float64 tensor"
                                   : "be an integer tensor";
}

std::string message(std::string_view operation, std::string_view name, std::string_view expected,
                    std::string_view came) {
  return fmt::format("{}: {} must {}, but got {}", operation, name, expected, came);
}

}  // namespace

std::string shape_text(const at::Tensor& tensor) { return c10::str(tensor.sym_sizes()); }

std::string dtype_text(const at::Tensor& tensor) {
  return std::string(c10::getDtypeNames(tensor.scalar_type()).first);
}

bool may_overlap(const at::Tensor& tensor) {
  c10::SmallVector<std::pair<int64_t, int64_t>> dims;
  for (int64_t d = 0; d < tensor.dim(); ++d) {
    if (tensor.size(d) > 1) dims.emplace_back(tensor.stride(d), tensor.size(d));
  }
  std::ranges::sort(dims);
  int64_t span = 1;
  for (const auto& [stride, size] : dims) {
    if (stride < span) return true;
    span += stride * (size - 1);
  }
  return false;
}

bool broadcasts_over(const at::Tensor& tensor, const at::Tensor& data, int64_t rank) {
  if (tensor.dim() != rank) return false;
  for (int64_t d = 0; d < rank; ++d) {
    if (tensor.sym_size(d) != 1 && tensor.sym_size(d) != data.sym_size(d)) return false;
  }
  return true;
}

void Call::speak_for(std::string_view operation, int fault_log) const {
  operation_ = operation;
  first_log_ = fault_log;
}

void Call::begin_backward(int64_t needs, int outputs,
                          std::initializer_list<const Optional*> context) {
  needs_ = needs;
  outputs_ = outputs;
  for (const Optional* given : context) context_.push_back(given->value_or(at::Tensor()));
}

void Call::end_forward(const at::Tensor& health) const {
  if (faults_.unchecked_mask.defined())
    refuse_non_flags(operation_, faults_.unchecked_mask, kernels::Culprit::kMask);
  if (faults_.guards && !health.is_meta()) track_faults(faults_, health);
}

void Call::refuse_missing(std::string_view name, std::string_view expected) const {
  C10_THROW_ERROR(TypeError, message(operation_, name, expected, "neither"));
}

void Call::refuse(std::string_view name, std::string_view expected, std::string_view came) const {
  C10_THROW_ERROR(ValueError, message(operation_, name, expected, came));
}

void Call::refuse_shape(const Input& input, std::string_view expected, const Input& other) const {
  refuse(input.name, fmt::format("{} {} {}", expected, other.name, shape_text(other.tensor)),
         "shape " + shape_text(input.tensor));
}

void Call::check_writable(const Input& input) const {
  if (!input.tensor.is_meta() && input.tensor.numel() > 0 && may_overlap(input.tensor)) {
    refuse(input.name, "have memory of its own for each element",
           "an expanded or overlapping tensor");
  }
}

void check_type(std::string_view operation, std::string_view name, Kinds kinds,
                const at::Tensor& tensor) {
  const auto refuse_type = [&](std::string_view expected, std::string_view came) {
    C10_THROW_ERROR(TypeError, message(operation, name, expected, came));
  };
  if (!tensor.defined()) refuse_type(text_of(kinds), "no tensor");
  if (tensor.is_nested()) refuse_type("be a dense tensor", "a nested one");
  if (tensor.layout() != at::kStrided) refuse_type("be a dense tensor", c10::str(tensor.layout()));
  if (!is_of(tensor.scalar_type(), kinds)) refuse_type(text_of(kinds), dtype_text(tensor));
}

Input Call::tensor(const char* name, Kinds kinds, const at::Tensor& tensor) const {
  check_type(operation_, name, kinds, tensor);
  if (!first_.tensor.defined()) first_ = {tensor, name};
  if (tensor.device() != first_.tensor.device()) {
    refuse(name,
           fmt::format("be on the device of {} ({})", first_.name, first_.tensor.device().str()),
           tensor.device().str());
  }
  return {tensor, name};
}

Input Call::tensor(const char* name, Kinds kinds, const Optional& given, double absent) const {
  return given.has_value() && given->defined() ? tensor(name, kinds, *given) : constant(absent);
}

Input Call::shaped_like(Input input, const Input& data) const {
  if (input.tensor.defined() && input.tensor.sym_sizes() != data.tensor.sym_sizes()) {
    refuse_shape(input, "have the shape of", data);
  }
  return input;
}

Input Call::as_logits(Input input) const {
  const at::Tensor& given = input.tensor;
  // A symbolic size is left to the real call, so that a compiler needs no guard on it.
  if (given.dim() == 0 ||
      given.sym_size(-1).maybe_as_int().value_or(0) > math::kLargestVocabulary) {
    refuse(input.name, "have a last dimension of at most 16777216 tokens",
           "shape " + shape_text(given));
  }
  return input;
}

Input Call::per_token_or_row(Input input, const Input& data) const {
  if (!input.tensor.defined()) return input;
  const int64_t rank = data.tensor.dim();
  if (offsets().defined() && input.tensor.dim() > 0 &&
      input.tensor.sym_sizes() != data.tensor.sym_sizes()) {
    const c10::SymInt rows = offsets().sym_numel() - 1;
    input.per_row = input.tensor.dim() <= 2 && input.tensor.sym_size(0) == rows &&
                    (input.tensor.dim() == 1 || input.tensor.sym_size(1) == 1);
    if (input.per_row) return input;
  }
  if (input.tensor.dim() > 0 && !broadcasts_over(input.tensor, data.tensor, rank) &&
      !broadcasts_over(input.tensor, data.tensor, rank - 1)) {
    refuse_shape(input, "hold a value for each token or each row of", data);
  }
  return input;
}

at::Tensor Call::mask(const Input& data, bool per_row) const {
  const Input mask = tensor("mask", Kinds::kNumeric, mask_, 1);
  if (!mask.tensor.defined()) return {};
  if (!broadcasts_over(mask.tensor, data.tensor, data.tensor.dim() - (per_row ? 1 : 0))) {
    refuse_shape(mask,
                 per_row ? "have the same size, or 1, in each dimension but the last of"
                         : "have the same size, or 1, in each dimension of",
                 data);
  }
  const at::Tensor& given = mask.tensor;
  // With a group, the error has to come before the first collective.
  if (given.element_size() >= 4 && reads_without_waiting(given) && !is_backward() && !has_group())
    return faults_.unchecked_mask = given;
  check_flags(given, kernels::Culprit::kMask);
  return given;
}

void Call::check_flags(const at::Tensor& flags, int argument) const {
  if (flags.is_meta() || !flags.is_signed() || flags.numel() == 0) return;
  if (!reads_without_waiting(flags))
    return faults_.unchecked.push_back({own_elements(flags), argument});
  if (is_backward()) return;
  // A wrong mask would make the flags of its padding count.
  if (faults_.unchecked_mask.defined())
    refuse_non_flags(operation_, std::exchange(faults_.unchecked_mask, {}),
                     kernels::Culprit::kMask);
  refuse_non_flags(operation_, flags, argument);
}

double Call::number(std::string_view name, double value, const Range& range) const {
  const bool above = range.excludes_low ? value > range.low : value >= range.low;
  if (!above || value > range.high) {
    refuse(name, fmt::format("be {}", range.text), fmt::format("{}", value));
  }
  return value;
}

std::optional<double> Call::number(std::string_view name, std::optional<double> given,
                                   const Range& range) const {
  return given.has_value() ? number(name, *given, range) : given;
}

std::optional<int64_t> Call::checked_dim(std::optional<int64_t> given, const Input& data) const {
  if (!given.has_value()) return given;
  const int64_t rank = std::max<int64_t>(data.tensor.dim(), 1), dim = *given;
  if (dim < -rank || dim >= rank) {
    refuse("dim",
           fmt::format("be from {} to {} for {} {}", -rank, rank - 1, data.name,
                       shape_text(data.tensor)),
           std::to_string(dim));
  }
  return dim < 0 ? dim + rank : dim;
}

size_t Call::choice(std::string_view name, std::string_view given,
                    std::initializer_list<std::string_view> choices) const {
  const auto* found = std::ranges::find_if(choices, [&](std::string_view each) {
    return std::ranges::equal(given, each, {}, [](char c) { return c == '-' ? '_' : c; });
  });
  if (found == choices.end()) {
    refuse(name, fmt::format("be one of '{}'", fmt::join(choices.begin(), choices.end(), "', '")),
           fmt::format("'{}'", given));
  }
  return found - choices.begin();
}

Guard Call::guard() const {
  using enum math::Policy;
  constexpr math::Policy kPolicies[] = {kGuard, kSkip, kSkipRow, kPropagate, kSkip};
  const bool differentiated = on_nonfinite_ == kGuardWithGradient;
  const size_t chosen = differentiated
                            ? 0
                            : choice("on_nonfinite", on_nonfinite_,
                                     {"guard", "skip", "skip_row", "propagate", "raise"});
  const math::Policy policy = kPolicies[chosen];
  if (is_backward()) return {operation_, policy == kGuard ? kSkip : policy, false, false, &faults_};
  const Streak streak = has_group()      ? Streak::kShared
                        : differentiated ? Streak::kDifferentiated
                                         : Streak::kPlain;
  faults_.guards = policy == kGuard;
  faults_.log = first_log_ + static_cast<int>(streak);
  return {operation_, policy, chosen + 1 == std::size(kPolicies), true, &faults_};
}

Group Call::group() const {
  // A compiler may trace a call where its group does not exist.
  const bool is_traced = first_.tensor.defined() && first_.tensor.is_meta();
  return is_traced || !group_.has_value() ? Group() : Group::named(std::string(*group_));
}

at::Tensor Call::gradient_for(int k, const Input& argument) const {
  return needs_gradient(k) ? per_position(argument.tensor, argument.tensor.scalar_type())
                           : at::Tensor();
}

}  // namespace rlguard::ops
