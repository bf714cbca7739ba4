#include "laws/step_references.h"
#include "laws/terms.h"

namespace rlguard::test::reference {
namespace {

Entry operator+(Entry a, const Entry& b) { return a += b; }

}  // namespace

Answer scan(const Problem& problem, const VtraceOptions& options, const ScanInputs& inputs) {
  Answer answer;
  auto& advantages = answer.add(problem, "value", Field::kPerElement, Field::kDetached);
  auto& returns = answer.add(problem, "returns", Field::kPerElement, Field::kDetached);
  const auto& arguments = problem.arguments;
  const auto term = [](const Real& x) { return Entry{x, x.magnitude(), 1}; };
  for (const Positions& row : problem.kept_rows) {
    if (row.empty()) continue;
    Entry next_value = inputs.bootstrap ? term(arguments.back()[row[0]]) : Entry{};
    Entry next_delta;
    std::vector<Entry> errors;  // Of this episode, last first.
    for (size_t step = row.size(); step-- > 0;) {
      const int64_t i = row[step];
      if (inputs.next_values) next_value = term(arguments.back()[i]);
      if (inputs.flags.terminates(i)) next_value = {};
      if (inputs.flags.ends(i)) {
        next_delta = {};
        errors.clear();
      }
      if (!std::ranges::binary_search(problem.used, i)) continue;
      const Entry value = inputs.values ? term(arguments[1][i]) : Entry{};
      const Wide ratio =
          inputs.log_probs
              ? exp(clamped(problem, arguments[2][i] - arguments[3][i], options.clamp, answer))
                    .value()
              : 1;
      const auto cut = [&](Wide bar) { return std::min(ratio, bar); };

      const Entry error =
          term(arguments[0][i]) + times(next_value, options.gamma) + times(value, -1);
      const Entry future = times(next_delta, options.gamma);
      Entry delta =
          times(error, cut(options.rho_bar)) + times(future, options.lam * cut(options.c_bar));
      if (inputs.steps) {
        errors.push_back(error);
        delta = {};
        for (int64_t k = 0; k < std::min(*inputs.steps, std::ssize(errors)); ++k)
          delta += times(errors.end()[-1 - k], std::pow(Wide{options.gamma} * options.lam, k));
      }
      if (inputs.retrace) {
        advantages[i] = error + future;
        returns[i] = value + advantages[i];
        next_delta = times(advantages[i], options.lam * cut(1));
        continue;
      }
      advantages[i] = inputs.log_probs ? times(error + future, cut(options.rho_pg_bar)) : delta;
      returns[i] = value + delta;
      next_value = value;
      next_delta = delta;
    }
  }
  return answer;
}

}  // namespace rlguard::test::reference
