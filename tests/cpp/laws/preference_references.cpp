#include "laws/step_references.h"
#include "laws/terms.h"

namespace rlguard::test::reference {
namespace {

Entry minus(Entry a, const Entry& b) { return a += times(b, -1); }

Wide softplus(Wide x) { return std::max<Wide>(x, 0) + std::log1p(std::exp(-std::abs(x))); }

Entry sigmoid_loss(const Problem& problem, const Entry& z, Wide smoothing) {
  const Wide x = z.value.value(), error = problem.bound * z.scale;
  const Wide value = (1 - smoothing) * softplus(-x) + smoothing * softplus(x);
  const Wide wrong = std::exp(-softplus(x));
  const Wide curvature = std::exp(-std::max<Wide>(std::abs(x) - error, 0));
  const Wide lost = problem.least_normal / problem.bound;
  return {function_of(z.value, value, smoothing - wrong,
                      smoothing + wrong + curvature * (z.scale + std::abs(x)) + lost),
          value + (smoothing + std::exp(-softplus(x - error))) * z.scale + lost};
}

// The slope's own error, from that of the mean, is of the relative size `roughness`.
Entry log_odds(const Problem& problem, const Entry& mean) {
  const Wide likeliest = -0x1p-24L, error = problem.bound * mean.scale;
  const Wide m = std::min(mean.value.value(), likeliest), rest = -std::expm1(m);
  const Wide steepest = -1 / std::expm1(std::min(m + error, likeliest));
  const Wide value = m - std::log(rest);
  if (mean.value.value() - error > likeliest) return relative_to_itself(value);
  const Wide roughness = m + error >= likeliest ? steepest : steepest - 1 / rest;
  return {function_of(mean.value, value, mean.value.value() > likeliest ? 0 : 1 / rest,
                      1 / rest + 2 * roughness / problem.bound),
          1 + std::abs(value) + steepest * mean.scale};
}

Entry pair_loss(const Problem& problem, const PreferenceLossOptions& o, const Entry& chosen,
                const Entry& rejected) {
  const Entry lead = minus(chosen, rejected), z = times(lead, o.beta);
  if (o.kind == "dpo") return sigmoid_loss(problem, z, o.label_smoothing);
  if (o.kind == "simpo")
    return sigmoid_loss(problem, minus(z, relative_to_itself(o.margin)), o.label_smoothing);
  if (o.kind == "orpo") {
    const Entry odds = minus(log_odds(problem, chosen), log_odds(problem, rejected));
    return minus(times(sigmoid_loss(problem, odds, 0), o.beta), chosen);
  }
  if (o.kind == "hinge") {
    const Entry gap = minus(relative_to_itself(1), z), active = above(problem, gap, 0);
    if (!possibly(active)) return {};
    return {function_of(gap.value, std::max<Wide>(gap.value.value(), 0), 1, active.scale),
            gap.scale};
  }
  const Entry error = minus(lead, relative_to_itself(1 / (2 * Wide{o.beta})));
  const Wide e = error.value.value();
  return {function_of(error.value, e * e, 2 * e, 2 * error.scale),
          (2 * std::abs(e) + problem.bound * error.scale) * error.scale};
}

}  // namespace

Answer preference_loss(const Problem& problem, const PreferenceLossOptions& options, size_t pairs) {
  const bool stands_alone = problem.arguments.size() == 1;
  const bool by_sums = options.kind == "dpo" || options.kind == "hinge";
  const auto sum_of = [&](const Positions& row) {
    Entry sum;
    for (const int64_t i : row)
      sum += relative_to_itself(problem.arguments[0][i] -
                                (stands_alone ? 0 : problem.arguments[1][i]));
    return sum;
  };
  std::map<std::string, Entry> sums;
  Wide live = 0;
  for (size_t k = 0; k + pairs < problem.rows.size(); ++k) {
    const Positions &first = problem.rows[k], &second = problem.rows[k + pairs];
    if (first.empty() || second.empty()) continue;
    const auto score = [&](const Positions& row, bool sum) {
      return divided(sum_of(row), sum ? 1 : count(row));
    };
    sums["value"] += pair_loss(problem, options, score(first, by_sums), score(second, by_sums));
    const Entry chosen = times(score(first, !stands_alone), options.beta);
    const Entry rejected = times(score(second, !stands_alone), options.beta);
    sums["rewards/chosen"] += chosen;
    sums["rewards/rejected"] += rejected;
    sums["rewards/margins"] += minus(chosen, rejected);
    sums["rewards/accuracies"] += above(problem, minus(chosen, rejected), 0);
    ++live;
  }
  Answer answer;
  const bool is_dead = problem.guards && live == 0 && problem.position_tally.bad > 0;
  for (const std::string name :
       {"value", "rewards/chosen", "rewards/rejected", "rewards/accuracies", "rewards/margins"}) {
    answer.add(problem, name, Field::kPerScope,
               name == "value" ? Field::kDifferentiable : Field::kDetached)[0] =
        is_dead ? Entry{std::numeric_limits<Wide>::quiet_NaN()} : divided(sums[name], live);
  }
  return answer;
}

}  // namespace rlguard::test::reference
