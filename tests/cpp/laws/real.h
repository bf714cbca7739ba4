// The number type of the references: a long double that records how it was computed.
//
// Its range holds any product of a few doubles, so a naive formula cannot overflow. Replaying the
// record gives the formula's gradient, and the size of the terms that were added up to make it.
#pragma once

#include <cmath>
#include <cstdint>
#include <limits>
#include <vector>

namespace rlguard::test {

using Wide = long double;
static_assert(std::numeric_limits<Wide>::max_exponent >= 16384, "long double is too narrow");

struct Derivative {
  Wide value = 0;
  Wide terms = 0;  ///< The sum of its terms' magnitudes.
};

class Real {
 public:
  /// A constant.
  Real(Wide value = 0) : value_(value) {}
  static Real variable(Wide value) { return {value, Step{}}; }

  Wide value() const { return value_; }
  Wide magnitude() const { return std::abs(value_); }

  friend Real operator+(const Real& a, const Real& b) {
    return derived(a.value_ + b.value_, a, 1, b, 1);
  }
  friend Real operator-(const Real& a, const Real& b) {
    return derived(a.value_ - b.value_, a, 1, b, -1);
  }
  friend Real operator*(const Real& a, const Real& b) {
    return derived(a.value_ * b.value_, a, b.value_, b, a.value_);
  }
  friend Real operator/(const Real& a, const Real& b) {
    const Wide quotient = a.value_ / b.value_;
    return derived(quotient, a, 1 / b.value_, b, -quotient / b.value_);
  }
  friend Real operator-(const Real& a) { return derived(-a.value_, a, -1); }
  Real& operator+=(const Real& other) { return *this = *this + other; }

  friend Real exp(const Real& a) {
    const Wide power = std::exp(a.value_);
    return derived(power, a, power);
  }
  /// The root of 0 has no gradient.
  friend Real sqrt(const Real& a) {
    const Wide root = std::sqrt(a.value_);
    return root == 0 ? Real() : derived(root, a, 1 / (2 * root));
  }
  /// A function of `a` given by its value and its slope, which is a sum of terms of size `terms`.
  friend Real function_of(const Real& a, Wide value, Wide slope, Wide terms = 0) {
    const Wide cancelled = std::copysign(std::fdim(terms, std::abs(slope)) / 2, slope);
    return derived(value, a, slope + cancelled, a, -cancelled);
  }
  /// Passes the gradient up to and on the bounds.
  friend Real clip(const Real& a, Wide low, Wide high) {
    if (a.value_ < low) return low;
    return a.value_ > high ? high : a;
  }

 private:
  friend class Tape;
  static constexpr int32_t kConstant = -1;

  struct Step {
    int32_t left = kConstant;
    int32_t right = kConstant;
    Wide by_left = 0;
    Wide by_right = 0;
  };

  Real(Wide value, const Step& step) : value_(value), step_(static_cast<int32_t>(steps_.size())) {
    steps_.push_back(step);
  }

  static Real derived(Wide value, const Real& a, Wide by_a, const Real& b = {}, Wide by_b = 0) {
    if (a.step_ == kConstant && b.step_ == kConstant) return value;
    return {value, Step{a.step_, b.step_, by_a, by_b}};
  }

  static inline std::vector<Step> steps_;
  Wide value_;
  int32_t step_ = kConstant;
};

/// Reverse-mode differentiation of what is computed while it lives. One may live at a time.
class Tape {
 public:
  Tape() { Real::steps_.clear(); }

  void seed(const Real& output, Wide incoming) {
    derivatives_.resize(Real::steps_.size());
    add(output.step_, {1, 1}, incoming);
  }

  void replay() {
    derivatives_.resize(Real::steps_.size());
    for (size_t i = derivatives_.size(); i-- > 0;) {
      const Real::Step& step = Real::steps_[i];
      add(step.left, derivatives_[i], step.by_left);
      add(step.right, derivatives_[i], step.by_right);
    }
  }

  const Derivative& derivative(const Real& variable) const { return derivatives_[variable.step_]; }

 private:
  void add(int32_t step, const Derivative& outer, Wide factor) {
    if (step == Real::kConstant) return;
    derivatives_[step].value += outer.value * factor;
    derivatives_[step].terms += outer.terms * std::abs(factor);
  }

  std::vector<Derivative> derivatives_;
};

}  // namespace rlguard::test
