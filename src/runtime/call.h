// The base of each operator's checked arguments: the checks, and the arguments that most share.
#pragma once

#include <ATen/core/Generator.h>
#include <c10/util/FunctionRef.h>

#include <initializer_list>
#include <string>

#include "runtime/operator.h"
#include "runtime/run.h"

namespace rlguard::ops {

enum class Kinds : uint8_t { kFloating, kNumeric, kInteger };

/// The numbers that an option accepts. NaN never is one.
struct Range {
  double low, high;
  bool excludes_low;
  const char* text;
};

/// A number or a tensor; the tensor counts if there are both.
struct Setting {
  const char* name;
  std::optional<double> number;
  at::Tensor tensor;
};

template <class Enum>
struct Choice {
  Enum value;
  std::string_view text;
};

/// Runs the backward kernel for incoming gradients of 1.
using UnitGradients = c10::function_ref<Tensors()>;

class Call {
 public:
  using Optional = std::optional<at::Tensor>;

  /// `fault_log` is the first of the operation's.
  void speak_for(std::string_view operation, int fault_log) const;
  /// `context` has the incoming gradients, `outputs` in number, and then the saved results.
  void begin_backward(int64_t needs, int outputs, std::initializer_list<const Optional*> context);
  /// Ends a forward pass, after all its collectives.
  void end_forward(const at::Tensor& health) const;

  /// A tensor of the given kinds, on the device of the first tensor that was read.
  Input tensor(const char* name, Kinds kinds, const at::Tensor& given) const;
  /// One that is missing reads as `absent`, and passes the checks below.
  Input tensor(const char* name, Kinds kinds, const Optional& given, double absent) const;
  Input shaped_like(Input input, const Input& data) const;
  /// A value for each position or each row of `data`.
  Input per_token_or_row(Input input, const Input& data) const;
  /// With a last dimension that is the vocabulary.
  Input as_logits(Input input) const;

  double number(std::string_view name, double given, const Range& range) const;
  std::optional<double> number(std::string_view name, std::optional<double> given,
                               const Range& range) const;
  /// Not negative.
  std::optional<int64_t> checked_dim(std::optional<int64_t> dim, const Input& data) const;
  /// The index of a string among `choices`, with hyphens read as underscores.
  size_t choice(std::string_view name, std::string_view given,
                std::initializer_list<std::string_view> choices) const;

  /// Undefined if there is none. With `per_row`, it lacks the data's last dimension.
  at::Tensor mask(const Input& data, bool per_row = false) const;
  /// -1 if there is none.
  int64_t mask_rank() const { return mask_.has_value() && mask_->defined() ? mask_->dim() : -1; }
  /// Refuses a mask or episode flags that are none; on a device, leaves that to the call's kernels.
  /// `argument` is one of a kernels::Culprit's.
  void check_flags(const at::Tensor& flags, int argument) const;
  /// Undefined if there are none.
  at::Tensor offsets() const { return tensor("offsets", Kinds::kInteger, offsets_, 0).tensor; }
  Guard guard() const;
  FaultContext& faults() const { return faults_; }
  bool has_group() const { return group_.has_value(); }
  /// This process alone, if there is none.
  Group group() const;

  bool is_backward() const { return needs_.has_value(); }
  /// The incoming gradient of output k, which reads as 0 if there is none.
  Input gradient(int k) const { return {context_[k]}; }
  const at::Tensor& saved(int k) const { return context_[outputs_ + k]; }
  /// Whether autograd finds it safe to write over the first argument.
  bool may_overwrite() const { return (needs_.value_or(0) & kMayOverwrite) != 0; }
  static constexpr int64_t kMayOverwrite = int64_t{1} << 32;
  /// `k` counts the differentiable arguments.
  bool needs_gradient(int k) const { return ((needs_.value_or(0) >> k) & 1) != 0; }
  /// Room for that gradient, or undefined if none is needed.
  at::Tensor gradient_for(int k, const Input& argument) const;

  /// Throws "<operation>: <name> must <expected>, but got <came>".
  [[noreturn]] void refuse(std::string_view name, std::string_view expected,
                           std::string_view came) const;
  [[noreturn]] void refuse_shape(const Input& input, std::string_view expected,
                                 const Input& other) const;
  /// A TypeError.
  [[noreturn]] void refuse_missing(std::string_view name, std::string_view expected) const;
  /// Refuses a tensor that cannot be written in place.
  void check_writable(const Input& input) const;

 protected:
  Optional mask_, offsets_;
  std::optional<std::string_view> group_;
  std::string_view on_nonfinite_;

 private:
  mutable std::string_view operation_;
  mutable FaultContext faults_;
  mutable int first_log_ = 0;
  mutable Input first_;
  std::optional<int64_t> needs_;
  int outputs_ = 0;
  c10::SmallVector<at::Tensor, 6> context_;
};

/// Throws a TypeError unless it is a dense tensor of the given kinds.
void check_type(std::string_view operation, std::string_view name, Kinds kinds,
                const at::Tensor& tensor);

/// False if each dimension steps over all that the finer ones span.
bool may_overlap(const at::Tensor& tensor);

std::string shape_text(const at::Tensor& tensor);
std::string dtype_text(const at::Tensor& tensor);

/// Whether `tensor` has exactly the first `rank` dimensions of `data`, but for sizes of 1.
bool broadcasts_over(const at::Tensor& tensor, const at::Tensor& data, int64_t rank);

}  // namespace rlguard::ops
