// Arithmetic that the references share: values together with the size of their terms.
#pragma once

#include <algorithm>

#include "laws/references.h"

namespace rlguard::test::reference {

using Series = std::vector<Real>;
inline constexpr Wide kInfinity = std::numeric_limits<Wide>::infinity();

inline Wide count(const auto& items) { return static_cast<Wide>(items.size()); }

inline Entry relative_to_itself(const Real& value) { return {value, value.magnitude()}; }

inline Entry& operator+=(Entry& sum, const Entry& term) {
  return sum = {sum.value + term.value, sum.scale + term.scale, sum.roundings + term.roundings};
}

inline Entry divided(const Entry& sum, Wide divisor) {
  return divisor == 0 ? Entry{}
                      : Entry{sum.value / divisor, sum.scale / divisor, sum.roundings / divisor};
}

inline Entry total(const Series& x, const Positions& positions) {
  Entry sum;
  for (const int64_t i : positions) sum += relative_to_itself(x[i]);
  return sum;
}

inline Real dot(const Series& a, const Series& b) {
  Real sum;
  for (size_t i = 0; i < a.size(); ++i) sum += a[i] * b[i];
  return sum;
}

/// Measured from the first value, since even a long double mean is too coarse for doubles that
/// differ in their last bits.
inline Series deviations(const Series& x, const Positions& positions) {
  Series result;
  result.reserve(positions.size());
  Real sum;
  for (const int64_t i : positions) sum += result.emplace_back(x[i] - x[positions[0]].value());
  const Real mean = sum / count(positions);
  for (Real& value : result) value = value - mean;
  return result;
}

inline Real variance(const Series& deviations, Wide correction) {
  if (count(deviations) <= correction) return 0;
  return dot(deviations, deviations) / (count(deviations) - correction);
}

/// A log-ratio that rounds to the bound in the working precision lies on it.
inline Real clamped(const Problem& problem, const Real& log_ratio, double clamp, Answer& answer) {
  const Wide size = log_ratio.magnitude();
  const double rounded =
      problem.float64_work ? static_cast<double>(size) : static_cast<float>(size);
  if (rounded <= clamp) return log_ratio;
  ++answer.clamped;
  return clip(log_ratio, -clamp, clamp);
}

inline Entry times(const Entry& x, Wide factor) {
  return {x.value * factor, x.scale * std::abs(factor), x.roundings * std::abs(factor)};
}

inline Entry indicator(bool condition) { return relative_to_itself(condition ? 1 : 0); }

/// An indicator that may come out either way.
inline Entry undecided(const Problem& problem) { return {0.5, 1 / problem.bound}; }

/// 1 if `x` is above `limit` and 0 if not; undecided where its error bound allows both.
inline Entry above(const Problem& problem, const Entry& x, Wide limit) {
  const Wide margin = x.value.value() - limit;
  return std::abs(margin) < problem.bound * x.scale ? undecided(problem) : indicator(margin > 0);
}

inline Entry below(const Problem& problem, const Entry& x, Wide limit) {
  return above(problem, times(x, -1), -limit);
}

inline bool surely(const Entry& indicator) { return indicator.value.value() == 1; }
inline bool possibly(const Entry& indicator) { return indicator.value.value() > 0; }

inline Entry either(const Entry& a, const Entry& b) {
  return a.value.value() > b.value.value() ? a : b;
}

inline Entry outside(const Problem& problem, const Entry& x, Wide low, Wide high) {
  return either(below(problem, x, low), above(problem, x, high));
}

/// The exponential of a sum within +-limit. The sum's error is its relative error.
inline Entry exp_of_sum(const Problem& problem, const Entry& sum, Wide limit) {
  const Wide power = std::exp(std::clamp(sum.value.value(), -limit, limit));
  if (surely(outside(problem, sum, -limit, limit))) return relative_to_itself(power);
  const Wide error = std::min(problem.bound * sum.scale, 2 * limit);
  return {power, power * (1 + std::expm1(error) / problem.bound)};
}

inline void count_clamped_row(const Problem& problem, const Positions& row, const Entry& sum,
                              Wide clamp, Answer& answer) {
  const Entry beyond = outside(problem, sum, -clamp, clamp);
  if (possibly(beyond)) (surely(beyond) ? answer.clamped : answer.maybe_clamped) += std::ssize(row);
}

inline Real log_of(const Real& x) { return function_of(x, std::log(x.value()), 1 / x.value()); }

/// The error of an exponential grows with its argument, and with that argument's own `noise`. One
/// near the subnormal range may be lost.
inline Real rough_exp(const Problem& problem, const Real& x, Wide noise = 0) {
  const Wide power = std::exp(x.value());
  const Wide lost = power < 2 * problem.least_normal ? power / problem.bound : 0;
  return function_of(x, power, power, power * (1 + x.magnitude() + noise) + lost);
}

/// e^x - 1 - x.
inline Wide exp_remainder(Wide x) {
  if (std::abs(x) > 0.01) return std::expm1(x) - x;
  Wide sum = 0;
  Wide term = x;
  for (int power = 2; power < 10; ++power) {
    term *= x / power;
    sum += term;
  }
  return sum;
}

}  // namespace rlguard::test::reference
