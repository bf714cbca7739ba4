// An operator's arguments by name, checked as they are read.
#pragma once

#include <ATen/core/ivalue.h>

#include <initializer_list>
#include <string>

#include "ops/job.h"

namespace c10 {
struct FunctionSchema;
}

namespace rlguard::ops {

using Tensors = std::vector<at::Tensor>;

enum class Kinds : uint8_t { kFloating, kNumeric, kInteger };

/// The numbers that an option accepts. NaN never is one.
struct Range {
  double low, high;
  bool excludes_low;
  const char* text;
};

inline constexpr Range kFiniteNonNegative{0, math::kLargest<double>, false,
                                          "finite and at least 0"};
inline constexpr Range kNonNegative{0, math::kInfinity, false, "at least 0"};
inline constexpr Range kPositive{0, math::kInfinity, true, "greater than 0"};

class Call {
 public:
  Call(std::string_view operation, const c10::FunctionSchema& schema,
       c10::ArrayRef<c10::IValue> arguments, bool backward, int fault_log = 0)
      : operation_(operation),
        schema_(schema),
        arguments_(arguments),
        backward_(backward),
        oversight_{.log = fault_log} {}

  const c10::IValue& operator[](std::string_view name) const;

  /// A tensor of the given kinds, on the device of the first tensor that was read.
  Input tensor(const char* name, Kinds kinds) const { return tensor(name, kinds, (*this)[name]); }
  Input tensor(const char* name, Kinds kinds, const c10::IValue& value) const;
  /// The same, in the shape of `data`.
  Input tensor_like(const char* name, Kinds kinds, const Input& data) const;
  /// A value for each position or each row of `data`.
  Input per_token_or_row(Input input, const Input& data) const;
  Input per_token_or_row(const char* name, const Input& data) const {
    return per_token_or_row(tensor(name, Kinds::kNumeric), data);
  }
  /// Undefined if there is none. With `per_row`, it lacks the data's last dimension.
  at::Tensor mask(const Input& data, bool per_row = false) const;
  /// Refuses a mask or episode flags that are none; on a device, leaves that to the call's kernels.
  /// `argument` is one of a kernels::Culprit's.
  void check_flags(const at::Tensor& flags, int argument) const;

  double number(std::string_view name, const Range& range) const;
  /// Infinity for None.
  double bound(std::string_view name, const Range& range) const;
  bool flag(std::string_view name) const { return (*this)[name].toBool(); }
  /// Not negative; nothing for None.
  std::optional<int64_t> dim(const Input& data) const;
  /// The index of a string among `choices`, with hyphens read as underscores.
  size_t choice(std::string_view name, std::initializer_list<std::string_view> choices) const {
    return choice_of(name, (*this)[name].toStringRef(), choices);
  }
  size_t choice_of(std::string_view name, const std::string& given,
                   std::initializer_list<std::string_view> choices) const;
  Guard guard() const;
  Oversight& oversight() const { return oversight_; }
  /// This process alone, if there is none.
  Group group() const;
  bool is_backward() const { return backward_; }

  /// In a backward pass: the incoming gradient of output k, which reads as 0 if there is none.
  Input gradient(int k) const;
  /// In a backward pass: the k-th saved output.
  at::Tensor saved(int k) const;
  /// In a backward pass: whether autograd finds it safe to write over the first argument.
  bool may_overwrite() const { return ((*this)["needs"].toInt() & kMayOverwrite) != 0; }
  static constexpr int64_t kMayOverwrite = int64_t{1} << 32;
  bool needs_gradient(int k) const { return (((*this)["needs"].toInt() >> k) & 1) != 0; }
  /// In a backward pass: room for the gradient of argument k, or undefined if none is needed.
  at::Tensor gradient_for(int k, const Input& argument) const;

  /// Throws "<operation>: <name> must <expected>, but got <came>".
  [[noreturn]] void refuse(std::string_view name, std::string_view expected,
                           std::string_view came) const;
  [[noreturn]] void refuse_shape(const Input& input, std::string_view expected,
                                 const Input& other) const;
  /// Refuses a tensor that cannot be written in place.
  void check_writable(const Input& input) const;

 private:
  std::string_view operation_;
  const c10::FunctionSchema& schema_;
  c10::ArrayRef<c10::IValue> arguments_;
  bool backward_;
  mutable Oversight oversight_;
  mutable Input first_;
};

/// Throws a TypeError unless it is a dense tensor of the given kinds.
void check_type(std::string_view operation, std::string_view name, Kinds kinds,
                const c10::IValue& value);

inline std::string group_argument() { return ", str? group=None"; }

/// False if each dimension steps over all that the finer ones span.
bool may_overlap(const at::Tensor& tensor);

std::string shape_text(const at::Tensor& tensor);
std::string dtype_text(const at::Tensor& tensor);

/// Whether `tensor` has exactly the first `rank` dimensions of `data`, but for sizes of 1.
bool broadcasts_over(const at::Tensor& tensor, const at::Tensor& data, int64_t rank);

}  // namespace rlguard::ops
