#include "backends/portable/lanes.h"

#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/where.h>

#include "rlguard/math/lanes.h"

namespace rlguard::portable {
namespace {

thread_local at::TensorOptions constants;

/// Calls `change(Bits(), integer dtype)` for the layout of x.
template <class Change>
at::Tensor with_bits(const Lanes& x, Change change) {
  if (x.tensor.scalar_type() == at::kDouble) return change(math::ExponentBits<double>(), at::kLong);
  return change(math::ExponentBits<float>(), at::kInt);
}

}  // namespace

ConstantScope::ConstantScope(at::TensorOptions options)
    : outer_(std::exchange(constants, options)) {}
ConstantScope::~ConstantScope() { constants = outer_; }

// Rounded first, because torch refuses a number that overflows the dtype.
Lanes::Lanes(double constant)
    : tensor(at::scalar_tensor(
          constants.dtype() == at::kDouble ? constant : math::round_to<float>(constant),
          constants)) {}

Lanes operator+(const Lanes& a, const Lanes& b) { return a.tensor.add(b.tensor); }
Lanes operator-(const Lanes& a, const Lanes& b) { return a.tensor.sub(b.tensor); }
Lanes operator*(const Lanes& a, const Lanes& b) { return a.tensor.mul(b.tensor); }
Lanes operator/(const Lanes& a, const Lanes& b) { return a.tensor.div(b.tensor); }
Lanes operator-(const Lanes& x) { return x.tensor.neg(); }
LaneMask operator<(const Lanes& a, const Lanes& b) { return {a.tensor.lt(b.tensor)}; }
LaneMask operator<=(const Lanes& a, const Lanes& b) { return {a.tensor.le(b.tensor)}; }
LaneMask operator>(const Lanes& a, const Lanes& b) { return b < a; }
LaneMask operator>=(const Lanes& a, const Lanes& b) { return b <= a; }
LaneMask operator==(const Lanes& a, const Lanes& b) { return {a.tensor.eq(b.tensor)}; }
LaneMask operator&&(const LaneMask& a, const LaneMask& b) {
  return {a.tensor.bitwise_and(b.tensor)};
}
LaneMask operator||(const LaneMask& a, const LaneMask& b) {
  return {a.tensor.bitwise_or(b.tensor)};
}
LaneMask operator!(const LaneMask& mask) { return {mask.tensor.logical_not()}; }

Lanes select(const LaneMask& mask, const Lanes& yes, const Lanes& no) {
  return at::where(mask.tensor, yes.tensor, no.tensor);
}

Lanes only(const LaneMask& mask, const Lanes& value) { return select(mask, value, Lanes(0.0)); }
Lanes min(const Lanes& a, const Lanes& b) { return a.tensor.minimum(b.tensor); }
Lanes max(const Lanes& a, const Lanes& b) { return a.tensor.maximum(b.tensor); }
Lanes abs(const Lanes& x) { return x.tensor.abs(); }
Lanes sqrt(const Lanes& x) { return x.tensor.sqrt(); }
Lanes nearest_integer(const Lanes& x) { return x.tensor.round(); }
Lanes exp(const Lanes& x) { return x.tensor.exp(); }
Lanes exp2_normal(const Lanes& x) { return x.tensor.exp2(); }
Lanes log(const Lanes& x) { return x.tensor.log(); }

Lanes unit_for(const Lanes& x) {
  return with_bits(x, [&]<class Bits>(Bits, at::ScalarType integer) {
    const at::Tensor field = x.tensor.view(integer).bitwise_and(Bits::kField);
    const at::Tensor normal = field.clamp(Bits::kOne, Bits::kTwiceBias - Bits::kOne);
    return normal.neg().add(Bits::kTwiceBias).view(x.tensor.scalar_type());
  });
}

Lanes exponent_of(const Lanes& x) {
  return with_bits(x, [&]<class Bits>(Bits, at::ScalarType integer) {
    const at::Tensor biased = unit_for(x).tensor.view(integer).bitwise_right_shift(Bits::kShift);
    return biased.neg().add(Bits::kBias).to(x.tensor.scalar_type());
  });
}

Lanes power_of_two(const Lanes& exponent) {
  return with_bits(exponent, [&]<class Bits>(Bits, at::ScalarType integer) {
    const at::Tensor biased = exponent.tensor.to(integer).add(Bits::kBias);
    return biased.bitwise_left_shift(Bits::kShift).view(exponent.tensor.scalar_type());
  });
}

}  // namespace rlguard::portable
