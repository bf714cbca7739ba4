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

Answer tanh_normal_log_prob(const Problem& problem) {
  Answer answer;
  auto& value = answer.add(problem, "value", Field::kPerElement);
  for (const int64_t i : problem.used) {
    const Real& u = problem.arguments[0][i];
    const Real& scale = problem.arguments[2][i];
    const Real z = (u - problem.arguments[1][i]) / scale;
    const Wide log_cosh =
        u.magnitude() + std::log1p(std::exp(-2 * u.magnitude())) - std::numbers::ln2_v<Wide>;
    // The last term is -log(1 - tanh(u)^2).
    for (const Real& term :
         {-z * z / 2, function_of(scale, -std::log(scale.value()), -1 / scale.value()),
          Real(-std::log(2 * std::numbers::pi_v<Wide>) / 2),
          function_of(u, 2 * log_cosh, 2 * std::tanh(u.value()))}) {
      value[i] += relative_to_itself(term);
    }
  }
  return answer;
}

}  // namespace rlguard::test::reference
