#include "portable/lanes.h"

#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/where.h>

#include "math/lanes.h"

namespace rlguard::portable {
namespace {

thread_local at::TensorOptions constants;

template <class T>
at::Tensor unit_bits(const at::Tensor& x, at::ScalarType integer) {
  using Bits = math::ExponentBits<T>;
  const at::Tensor exponent = x.view(integer).bitwise_and(Bits::kField);
  return exponent.clamp(Bits::kOne, Bits::kTwiceBias - Bits::kOne).neg().add(Bits::kTwiceBias);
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
Lanes exp(const Lanes& x) { return x.tensor.exp(); }

Lanes unit_for(const Lanes& x) {
  const at::ScalarType dtype = x.tensor.scalar_type();
  const at::Tensor bits = dtype == at::kDouble ? unit_bits<double>(x.tensor, at::kLong)
                                               : unit_bits<float>(x.tensor, at::kInt);
  return bits.view(dtype);
}

}  // namespace rlguard::portable
