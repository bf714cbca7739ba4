#include <numbers>

#include "laws/step_references.h"
#include "laws/terms.h"

namespace rlguard::test::reference {

Answer log1mexp(const Problem& problem) {
  Answer answer;
  auto& value = answer.add(problem, "value", Field::kPerElement);
  for (const int64_t i : problem.used) {
    const Real& variable = problem.arguments[0][i];
    const Wide x = variable.value();
    const Wide result = x < -1 ? std::log1p(-std::exp(x)) : std::log(-std::expm1(x));
    value[i] = relative_to_itself(function_of(variable, result, std::exp(x) / std::expm1(x)));
  }
  return answer;
}

namespace {

const Wide kLogRootTwoPi = std::log(2 * std::numbers::pi_v<Wide>) / 2;

Entry sum_of_terms(std::initializer_list<Real> terms) {
  Entry sum;
  for (const Real& term : terms) sum += relative_to_itself(term);
  return sum;
}

// Beyond this, a result saturates or a term vanishes either way, and a long double would overflow.
Real bounded_exp(const Real& x) { return exp(clip(x, -2500, 2500)); }

}  // namespace

Answer density(const Problem& problem, Density formula, bool summed) {
  Answer answer;
  auto& value = answer.add(problem, "value", summed ? Field::kPerScope : Field::kPerElement);
  for (size_t row = 0; row < problem.rows.size(); ++row) {
    for (const int64_t i : problem.rows[row]) {
      std::vector<Real> arguments;
      arguments.reserve(problem.arguments.size());
      for (const Series& each : problem.arguments) arguments.push_back(each[i]);
      Entry term = formula(arguments);
      term.roundings = 1;
      value[summed ? row : i] += term;
    }
  }
  return answer;
}

Entry tanh_normal_log_prob(const std::vector<Real>& arguments) {
  const Real &u = arguments[0], &scale = arguments[2], z = (u - arguments[1]) / scale;
  const Wide log_cosh =
      u.magnitude() + std::log1p(std::exp(-2 * u.magnitude())) - std::numbers::ln2_v<Wide>;
  // The last term is -log(1 - tanh(u)^2).
  return sum_of_terms({-z * z / 2, -log_of(scale), -kLogRootTwoPi,
                       function_of(u, 2 * log_cosh, 2 * std::tanh(u.value()))});
}

Entry normal_log_prob(const std::vector<Real>& arguments) {
  const Real z = (arguments[0] - arguments[1]) * bounded_exp(-arguments[2]);
  return sum_of_terms({-z * z / 2, -arguments[2], -kLogRootTwoPi});
}

Entry normal_entropy(const std::vector<Real>& arguments) {
  return sum_of_terms({arguments[0], 0.5L + kLogRootTwoPi});
}

Entry normal_kl(const std::vector<Real>& arguments) {
  const Real z = (arguments[0] - arguments[2]) * bounded_exp(-arguments[3]);
  const Real log_ratio = 2 * (arguments[1] - arguments[3]);
  const Wide y = std::min<Wide>(log_ratio.value(), 5000);
  // The rounding of the exponent is the exponential's relative error.
  const Wide growth = 1 + std::max<Wide>(y, 0), excess = std::expm1(y);
  const Real variances =
      function_of(log_ratio, exp_remainder(y), excess, std::abs(excess) * growth) / 2;
  Entry sum{variances, variances.magnitude() * growth};
  return sum += relative_to_itself(z * z / 2);
}

}  // namespace rlguard::test::reference
