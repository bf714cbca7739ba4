// Making and comparing tensors.
#pragma once

#include <ATen/core/Tensor.h>
#include <gtest/gtest.h>

#include <initializer_list>
#include <limits>
#include <string>
#include <vector>

#include "rlguard/health.h"

namespace rlguard::test {

inline constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
inline constexpr double kInf = std::numeric_limits<double>::infinity();
inline constexpr double kFloatMax = std::numeric_limits<float>::max();
inline constexpr double kDoubleMax = std::numeric_limits<double>::max();
inline constexpr double kHalfMax = 65504;

/// The documented error bounds of float32 and float64 work.
inline constexpr double kFloatBound = 2e-6;
inline constexpr double kDoubleBound = 1e-13;

inline constexpr at::ScalarType kFloatingTypes[] = {at::kFloat, at::kDouble, at::kHalf,
                                                    at::kBFloat16};

struct Limits {
  double largest;
  double smallest;  ///< The least positive subnormal.
  double epsilon;
};
Limits limits_of(at::ScalarType dtype);

using Values = std::vector<double>;
using Rows = std::initializer_list<std::initializer_list<double>>;

at::Tensor from_values(const Values& values, at::ScalarType dtype = at::kFloat);
at::Tensor from_rows(Rows rows, at::ScalarType dtype = at::kFloat);
/// In row-major order.
Values values_of(const at::Tensor& tensor);

/// Standard normal float64 draws on the CPU.
at::Tensor normal(at::IntArrayRef shape, uint64_t seed);

/// Unlike `to`, this keeps gaps, overlaps and the storage offset.
at::Tensor moved(const at::Tensor& tensor, at::Device device);

inline at::Tensor leaf(const at::Tensor& tensor) { return tensor.detach().requires_grad_(); }

/// Each element is within `relative` of its expected value. Zeros, infinities and NaN must match.
testing::AssertionResult near(const at::Tensor& actual, const Values& expected,
                              double relative = kFloatBound);
inline testing::AssertionResult equals(const at::Tensor& actual, const Values& expected) {
  return near(actual, expected, 0);
}
/// Two undefined tensors are the same as well.
testing::AssertionResult same_bits(const at::Tensor& actual, const at::Tensor& expected);

/// A `Health` as plain numbers.
struct Counts {
  int64_t kept = 0;
  int64_t used = 0;
  int64_t nan = 0;
  int64_t pos_inf = 0;
  int64_t neg_inf = 0;
  int64_t out_of_domain = 0;
  int64_t clamped = 0;
  int64_t saturated = 0;
  int64_t empty_rows = 0;

  int64_t bad() const { return nan + pos_inf + neg_inf + out_of_domain; }
  bool operator==(const Counts&) const = default;
};
std::ostream& operator<<(std::ostream& out, const Counts& counts);

/// Fails the test if `bad` or `ok` disagrees with the other fields.
Counts counts_of(const Health& health);

/// The message, without any backtrace, of the `Error` that `call` throws.
template <class Error, class Call>
std::string message_of(const Call& call) {
  try {
    call();
  } catch (const Error& error) {
    if constexpr (std::is_base_of_v<c10::Error, Error>) {
      return error.msg();
    } else {
      return error.what();
    }
  } catch (const std::exception& error) {
    return std::string("(an error of another type) ") + error.what();
  }
  return "(nothing was thrown)";
}

testing::AssertionResult contains(const std::string& text, const std::string& part);

}  // namespace rlguard::test
