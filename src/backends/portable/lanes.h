// A whole tensor as a lane type. See math/lanes.h for what each function promises.
#pragma once

#include <ATen/core/Tensor.h>

namespace rlguard::portable {

struct LaneMask {
  at::Tensor tensor;
};

struct Lanes {
  at::Tensor tensor;

  Lanes() = default;
  Lanes(at::Tensor values) : tensor(std::move(values)) {}
  /// On the device and in the dtype of the innermost ConstantScope.
  explicit Lanes(double constant);
};

/// Formulas make constants from bare numbers, so the device and dtype have to come from here.
class ConstantScope {
 public:
  explicit ConstantScope(at::TensorOptions options);
  ConstantScope(const ConstantScope&) = delete;
  ConstantScope& operator=(const ConstantScope&) = delete;
  ~ConstantScope();

 private:
  at::TensorOptions outer_;
};

Lanes operator+(const Lanes& a, const Lanes& b);
Lanes operator-(const Lanes& a, const Lanes& b);
Lanes operator*(const Lanes& a, const Lanes& b);
Lanes operator/(const Lanes& a, const Lanes& b);
Lanes operator-(const Lanes& x);
LaneMask operator<(const Lanes& a, const Lanes& b);
LaneMask operator<=(const Lanes& a, const Lanes& b);
LaneMask operator>(const Lanes& a, const Lanes& b);
LaneMask operator>=(const Lanes& a, const Lanes& b);
LaneMask operator==(const Lanes& a, const Lanes& b);
LaneMask operator&&(const LaneMask& a, const LaneMask& b);
LaneMask operator||(const LaneMask& a, const LaneMask& b);
LaneMask operator!(const LaneMask& mask);

Lanes select(const LaneMask& mask, const Lanes& yes, const Lanes& no);
Lanes only(const LaneMask& mask, const Lanes& value);
inline Lanes unless(const LaneMask& mask, const Lanes& value) { return only(!mask, value); }
Lanes min(const Lanes& a, const Lanes& b);
Lanes max(const Lanes& a, const Lanes& b);
Lanes abs(const Lanes& x);
Lanes sqrt(const Lanes& x);
Lanes nearest_integer(const Lanes& x);
Lanes exp(const Lanes& x);
inline Lanes exp_normal(const Lanes& x) { return exp(x); }
Lanes exp2_normal(const Lanes& x);
Lanes log(const Lanes& x);
Lanes unit_for(const Lanes& x);
Lanes exponent_of(const Lanes& x);
Lanes power_of_two(const Lanes& exponent);

/// Looking would wait for the device.
inline bool any(const LaneMask& /*mask*/) { return true; }

/// Rows are no wider than positions here.
template <class T>
Lanes round_to(const Lanes& x) {
  return x;
}

}  // namespace rlguard::portable
