#include "ops/call.h"

#include <ATen/core/function_schema.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include "ops/faults.h"
#include "ops/flags.h"
#include "ops/results.h"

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

const c10::IValue& Call::operator[](std::string_view name) const {
  const auto& declared = schema_.arguments();
  const auto found = std::ranges::find(declared, name, &c10::Argument::name);
  TORCH_INTERNAL_ASSERT(found != declared.end(), operation_, " has no argument ", name);
  return arguments_[found - declared.begin()];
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
                const c10::IValue& value) {
  const auto refuse_type = [&](std::string_view expected, std::string_view came) {
    C10_THROW_ERROR(TypeError, message(operation, name, expected, came));
  };
  if (!value.isTensor() || !value.toTensor().defined()) refuse_type(text_of(kinds), "no tensor");
  const at::Tensor& tensor = value.toTensor();
  if (tensor.is_nested()) refuse_type("be a dense tensor", "a nested one");
  if (tensor.layout() != at::kStrided) refuse_type("be a dense tensor", c10::str(tensor.layout()));
  if (!is_of(tensor.scalar_type(), kinds)) refuse_type(text_of(kinds), dtype_text(tensor));
}

Input Call::tensor(const char* name, Kinds kinds, const c10::IValue& value) const {
  check_type(operation_, name, kinds, value);
  const at::Tensor& tensor = value.toTensor();
  if (!first_.tensor.defined()) first_ = {tensor, name};
  if (tensor.device() != first_.tensor.device()) {
    refuse(name,
           fmt::format("be on the device of {} ({})", first_.name, first_.tensor.device().str()),
           tensor.device().str());
  }
  return {tensor, name};
}

Input Call::tensor_like(const char* name, Kinds kinds, const Input& data) const {
  Input input = tensor(name, kinds);
  if (input.tensor.sym_sizes() != data.tensor.sym_sizes()) {
    refuse_shape(input, "have the shape of", data);
  }
  return input;
}

Input Call::per_token_or_row(Input input, const Input& data) const {
  const int64_t rank = data.tensor.dim();
  if (!(*this)["offsets"].isNone() && input.tensor.dim() > 0 &&
      input.tensor.sym_sizes() != data.tensor.sym_sizes()) {
    const c10::SymInt rows = tensor("offsets", Kinds::kInteger).tensor.sym_numel() - 1;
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
  const c10::IValue& value = (*this)["mask"];
  if (value.isNone() || !value.toTensor().defined()) return {};
  const Input mask = tensor("mask", Kinds::kNumeric);
  if (!broadcasts_over(mask.tensor, data.tensor, data.tensor.dim() - (per_row ? 1 : 0))) {
    refuse_shape(mask,
                 per_row ? "have the same size, or 1, in each dimension but the last of"
                         : "have the same size, or 1, in each dimension of",
                 data);
  }
  check_flags(mask.tensor, kernels::Culprit::kMask);
  return mask.tensor;
}

void Call::check_flags(const at::Tensor& flags, int argument) const {
  if (flags.is_meta() || !flags.is_signed() || flags.numel() == 0) return;
  if (!reads_without_waiting(flags))
    return oversight_.doubted.push_back({own_elements(flags), argument});
  if (!backward_) refuse_non_flags(operation_, flags, argument);
}

double Call::number(std::string_view name, const Range& range) const {
  const double value = (*this)[name].toDouble();
  const bool above = range.excludes_low ? value > range.low : value >= range.low;
  if (!above || value > range.high) {
    refuse(name, fmt::format("be {}", range.text), fmt::format("{}", value));
  }
  return value;
}

double Call::bound(std::string_view name, const Range& range) const {
  return (*this)[name].isNone() ? math::kInfinity : number(name, range);
}

std::optional<int64_t> Call::dim(const Input& data) const {
  const c10::IValue& value = (*this)["dim"];
  if (value.isNone()) return std::nullopt;
  const int64_t rank = std::max<int64_t>(data.tensor.dim(), 1);
  const int64_t dim = value.toInt();
  if (dim < -rank || dim >= rank) {
    refuse("dim",
           fmt::format("be from {} to {} for {} {}", -rank, rank - 1, data.name,
                       shape_text(data.tensor)),
           std::to_string(dim));
  }
  return dim < 0 ? dim + rank : dim;
}

size_t Call::choice_of(std::string_view name, const std::string& given,
                       std::initializer_list<std::string_view> choices) const {
  std::string plain = given;
  std::ranges::replace(plain, '-', '_');
  const auto* found = std::ranges::find(choices, plain);
  if (found == choices.end()) {
    refuse(name, fmt::format("be one of '{}'", fmt::join(choices.begin(), choices.end(), "', '")),
           "'" + given + "'");
  }
  return found - choices.begin();
}

Guard Call::guard() const {
  using enum math::Policy;
  constexpr math::Policy kPolicies[] = {kGuard, kSkip, kSkipRow, kPropagate, kSkip};
  const size_t chosen =
      (*this)["on_nonfinite"].toStringRef() == kGuardWithGradient
          ? 0
          : choice("on_nonfinite", {"guard", "skip", "skip_row", "propagate", "raise"});
  const math::Policy policy = kPolicies[chosen];
  if (backward_) return {operation_, policy == kGuard ? kSkip : policy, false, false, &oversight_};
  oversight_.guards = policy == kGuard;
  return {operation_, policy, chosen + 1 == std::size(kPolicies), true, &oversight_};
}

Group Call::group() const {
  // A compiler may trace a call where its group does not exist.
  return first_.tensor.defined() && first_.tensor.is_meta()
             ? Group()
             : Group::named((*this)["group"].toOptional<std::string>());
}

Input Call::gradient(int k) const {
  const c10::IValue& value = (*this)["grad" + std::to_string(k)];
  return value.isNone() ? constant(0) : Input{value.toTensor()};
}

at::Tensor Call::saved(int k) const { return (*this)["saved" + std::to_string(k)].toTensor(); }

at::Tensor Call::gradient_for(int k, const Input& argument) const {
  return needs_gradient(k) ? per_position(argument.tensor, argument.tensor.scalar_type())
                           : at::Tensor();
}

}  // namespace rlguard::ops
