#include "laws/references.h"

#include <algorithm>

#include "laws/terms.h"

namespace rlguard::test {

std::vector<Entry>& Answer::add(const Problem& problem, const std::string& name,
                                Field::Extent extent, Field::Kind kind) {
  const size_t size =
      extent == Field::kPerScope ? problem.scopes.size() : problem.arguments[0].size();
  return (fields[name] = Field{extent, kind, std::vector<Entry>(size)}).entries;
}

namespace reference {
namespace {

void scale_by_largest(std::vector<Entry>& entries, const Positions& positions) {
  Wide largest = 0;
  for (const int64_t i : positions) largest = std::max(largest, entries[i].value.magnitude());
  for (const int64_t i : positions) entries[i].scale = largest;
}

// `value`, with a gradient that all of its occurrences share.
Real mean_of_equals(const Series& x, const Positions& scope, Wide value) {
  Real offsets;
  Wide ties = 0;
  for (const int64_t i : scope) {
    if (x[i].value() != value) continue;
    offsets += x[i] - value;
    ++ties;
  }
  return value + offsets / ties;
}

Series tempered(Series row, Real temperature, const Problem& problem) {
  if (!std::isfinite(temperature.value())) temperature = 1;
  for (Real& logit : row) {
    if (std::isnan(logit.value())) logit = -kInfinity;
  }
  const auto top = std::ranges::max_element(row, {}, &Real::value);
  const Wide max = top->value();
  if (std::isinf(max) || max <= -problem.largest) {
    for (Real& logit : row) logit = logit.value() == max ? 0 : -kInfinity;
    return row;
  }
  if (temperature.value() <= 0) {
    std::ranges::fill(row, -kInfinity);
    *top = 0;
    return row;
  }
  const Wide largest = problem.largest;
  const bool shifted = std::ranges::any_of(row, [&](const Real& logit) {
    if (logit.value() == -largest) return max / temperature.value() < -0.99 * largest;
    return logit.value() > -largest && logit.magnitude() / temperature.value() > largest;
  });
  for (Real& logit : row) {
    if (logit.value() <= -largest) {
      logit = logit.value();
      continue;
    }
    logit = (logit - (shifted ? max : 0)) / temperature;
    // Whatever rounds to the lowest value is a ban to backward.
    if (logit.value() < -largest * (1 - problem.epsilon / 4)) logit = logit.value();
    if (logit.magnitude() < problem.least_normal) {
      // Backward reads the result, and a subnormal is rounded as coarsely as the least normal
      // number. Terms of that size, which cancel, allow for this in the temperature's gradient.
      const Real quantum = problem.least_normal * temperature.value() / temperature / 2;
      // NOLINTNEXTLINE(misc-redundant-expression): see above.
      logit += quantum - quantum;
    }
  }
  return row;
}

}  // namespace

Answer log_ratio(const Problem& problem, double clamp) {
  Answer answer;
  auto& value = answer.add(problem, "value", Field::kPerElement);
  for (const int64_t i : problem.used) {
    const Real difference = problem.arguments[0][i] - problem.arguments[1][i];
    value[i] = relative_to_itself(clamped(problem, difference, clamp, answer));
  }
  return answer;
}

Answer temperature(const Problem& problem, std::optional<double> number) {
  Answer answer;
  auto& value = answer.add(problem, "value", Field::kPerElement);
  const Series& logits = problem.arguments[0];
  const int64_t width = problem.shape.empty() ? 1 : problem.shape.back();
  for (int64_t first = 0; first < std::ssize(logits); first += width) {
    const Series row = tempered({logits.begin() + first, logits.begin() + first + width},
                                number ? Real(*number) : problem.arguments[1][first], problem);
    const bool used = std::ranges::binary_search(problem.used, first / width);
    for (int64_t i = 0; i < width; ++i) {
      value[first + i] = relative_to_itself(used ? row[i] : row[i].value());
      if (row[i].value() == -problem.largest) value[first + i].scale = 0;
    }
  }
  return answer;
}

Answer l2_normalize(const Problem& problem) {
  Answer answer;
  auto& value = answer.add(problem, "value", Field::kPerElement);
  const Series& x = problem.arguments[0];
  for (const Positions& scope : problem.scopes) {
    Real squares;
    for (const int64_t i : scope) squares += x[i] * x[i];
    const Real norm = sqrt(squares);
    if (norm.value() == 0) continue;
    for (const int64_t i : scope) value[i] = relative_to_itself(x[i] / norm);
  }
  return answer;
}

Answer whiten(const Problem& problem, double eps, double correction, bool center) {
  Answer answer;
  auto& value = answer.add(problem, "value", Field::kPerElement);
  const Series& x = problem.arguments[0];
  for (const Positions& scope : problem.scopes) {
    const Series deviation = deviations(x, scope);
    const Real divisor = sqrt(variance(deviation, correction) + eps);
    const Entry offset = center ? Entry{} : divided(total(x, scope), count(scope));
    for (size_t k = 0; k < scope.size(); ++k) {
      value[scope[k]].value = (divisor.value() == 0 ? 0 : deviation[k] / divisor) + offset.value;
    }
    scale_by_largest(value, scope);
    for (const int64_t i : scope) value[i].scale += offset.scale;
  }
  return answer;
}

Answer group_normalize(const Problem& problem, bool leave_one_out, bool scale, double eps) {
  Answer answer;
  auto& value = answer.add(problem, "value", Field::kPerElement, Field::kDetached);
  for (const Positions& group : problem.scopes) {
    if (group.size() < 2) continue;
    const Series deviation = deviations(problem.arguments[0], group);
    const Real divisor = scale ? sqrt(variance(deviation, 1)) + eps : 1;
    if (divisor.value() == 0) continue;
    for (size_t k = 0; k < group.size(); ++k) {
      // Deviations add up to 0, so the others' add up to minus this one.
      const Real baseline = leave_one_out ? -deviation[k] / (count(group) - 1) : 0;
      value[group[k]].value = (deviation[k] - baseline) / divisor;
    }
    scale_by_largest(value, group);
  }
  return answer;
}

Answer group_baseline(const Problem& problem, bool scale, double eps) {
  Answer answer;
  auto& value = answer.add(problem, "value", Field::kPerElement, Field::kDetached);
  const Series& scores = problem.arguments[0];
  for (const Positions& group : problem.scopes) {
    if (group.size() < 2) continue;
    const Series deviation = deviations(scores, group);
    const Real divisor = scale ? sqrt(variance(deviation, 1)) + eps : 1;
    if (divisor.value() == 0) continue;
    if (problem.arguments.size() == 1) {
      Positions order = group;
      std::ranges::sort(order, {}, [&](int64_t i) { return -scores[i].value(); });
      value[order[0]] = relative_to_itself((scores[order[0]] - scores[order[1]]) / divisor);
      value[order[0]].roundings = 4 * std::sqrt(count(group));
      continue;
    }
    Series weights;
    for (const int64_t i : group) weights.push_back(problem.arguments[1][i]);
    const Wide weight = total(problem.arguments[1], group).value.value();
    const Real baseline = weight == 0 ? 0 : dot(weights, deviation) / weight;
    for (size_t k = 0; k < group.size(); ++k)
      value[group[k]].value = (deviation[k] - baseline) / divisor;
    scale_by_largest(value, group);
  }
  return answer;
}

Answer stats(const Problem& problem, double correction) {
  Answer answer;
  auto& counts = answer.add(problem, "count", Field::kPerScope, Field::kCount);
  auto& sums = answer.add(problem, "sum", Field::kPerScope);
  auto& means = answer.add(problem, "mean", Field::kPerScope);
  auto& vars = answer.add(problem, "var", Field::kPerScope);
  auto& stds = answer.add(problem, "std", Field::kPerScope);
  auto& mins = answer.add(problem, "min", Field::kPerScope);
  auto& maxes = answer.add(problem, "max", Field::kPerScope);
  const Series& x = problem.arguments[0];
  for (size_t s = 0; s < problem.scopes.size(); ++s) {
    const Positions& scope = problem.scopes[s];
    if (scope.empty()) continue;
    counts[s].value = count(scope);
    sums[s] = total(x, scope);
    means[s] = divided(sums[s], count(scope));
    vars[s] = relative_to_itself(variance(deviations(x, scope), correction));
    stds[s] = relative_to_itself(sqrt(vars[s].value));
    const auto [least, most] =
        std::ranges::minmax(scope, {}, [&](int64_t i) { return x[i].value(); });
    mins[s].value = mean_of_equals(x, scope, x[least].value());
    maxes[s].value = mean_of_equals(x, scope, x[most].value());
  }
  return answer;
}

Answer mean(const Problem& problem) {
  Answer answer;
  auto& value = answer.add(problem, "value", Field::kPerScope);
  for (size_t s = 0; s < problem.scopes.size(); ++s) {
    value[s] = divided(total(problem.arguments[0], problem.scopes[s]), count(problem.scopes[s]));
  }
  return answer;
}

Answer pearson(const Problem& problem) {
  Answer answer;
  auto& value = answer.add(problem, "value", Field::kPerScope);
  const Series x = deviations(problem.arguments[0], problem.used);
  const Series y = deviations(problem.arguments[1], problem.used);
  const Real norms = sqrt(dot(x, x)) * sqrt(dot(y, y));
  if (norms.value() != 0) value[0] = {dot(x, y) / norms, 1};
  return answer;
}

Answer quantile(const Problem& problem, double q) {
  Answer answer;
  auto& value = answer.add(problem, "value", Field::kPerScope);
  const Series& x = problem.arguments[0];
  for (size_t s = 0; s < problem.scopes.size(); ++s) {
    Positions order = problem.scopes[s];
    if (order.empty()) continue;
    std::ranges::sort(order, {}, [&](int64_t i) { return x[i].value(); });
    const auto with_its_ties = [&](Wide rank) {
      const Wide own = x[order[static_cast<size_t>(rank)]].value();
      const auto ties =
          std::ranges::equal_range(order, own, {}, [&](int64_t i) { return x[i].value(); });
      Real mean = own;
      for (const int64_t i : ties) mean += (x[i] - own) / count(ties);
      return relative_to_itself(mean);
    };
    const Wide place = q * (count(order) - 1), weight = place - std::floor(place);
    value[s] = times(with_its_ties(std::floor(place)), 1 - weight);
    value[s] += times(with_its_ties(std::ceil(place)), weight);
  }
  return answer;
}

Answer log_sum_exp(const Problem& problem) {
  Answer answer;
  auto& value = answer.add(problem, "value", Field::kPerScope);
  const Series& x = problem.arguments[0];
  for (size_t s = 0; s < problem.scopes.size(); ++s) {
    if (problem.scopes[s].empty()) continue;
    Wide high = -kInfinity;
    for (const int64_t i : problem.scopes[s]) high = std::max(high, x[i].value());
    Real sum;
    for (const int64_t i : problem.scopes[s]) sum += rough_exp(problem, x[i] - high);
    value[s] = {high + log_of(sum), 1 + std::abs(high) + std::log(sum.value())};
  }
  return answer;
}

Answer explained_variance(const Problem& problem) {
  Answer answer;
  auto& value = answer.add(problem, "value", Field::kPerScope, Field::kDetached);
  const Series x = deviations(problem.arguments[0], problem.used);
  const Series y = deviations(problem.arguments[1], problem.used);
  Series residuals;
  for (size_t k = 0; k < y.size(); ++k) residuals.push_back(y[k] - x[k]);
  if (const Wide squares = dot(y, y).value(); squares > 0)
    value[0] = {1 - dot(residuals, residuals) / squares, 1 + 2 * dot(x, x).value() / squares};
  return answer;
}

Answer running_update(const Problem& problem, const StateOfElement& before) {
  Answer answer;
  auto& counts = answer.add(problem, "count", Field::kPerScope, Field::kCount);
  auto& means = answer.add(problem, "mean", Field::kPerScope, Field::kFloat64State);
  auto& vars = answer.add(problem, "var", Field::kPerScope, Field::kFloat64State);
  for (int64_t s = 0; s < std::ssize(problem.scopes); ++s) {
    const Positions& batch = problem.scopes[s];
    const State old = before(s);
    const auto seen = static_cast<Wide>(old.count);
    const Wide all = seen + count(batch);
    if (all == 0) continue;
    Entry sum = total(problem.arguments[0], batch);
    const Real gap = divided(sum, count(batch)).value - old.mean;
    const Series deviation = deviations(problem.arguments[0], batch);
    sum += relative_to_itself(seen * old.mean);
    counts[s].value = all;
    means[s] = divided(sum, all);
    vars[s] = relative_to_itself(
        (seen * old.var + dot(deviation, deviation) + gap * gap * seen * count(batch) / all) / all);
  }
  return answer;
}

Answer running_normalize(const Problem& problem, int64_t elements, const StateOfElement& state,
                         double eps, double limit) {
  Answer answer;
  auto& value = answer.add(problem, "value", Field::kPerElement);
  const Series& x = problem.arguments[0];
  for (const int64_t i : problem.used) {
    const State seen = state(i % elements);
    const Real divisor = sqrt(Real(seen.var) + eps);
    if (seen.count == 0) {
      value[i].value = x[i];
    } else if (divisor.value() != 0) {
      value[i].value = clip((x[i] - seen.mean) / divisor, -limit, limit);
    }
  }
  for (const Positions& row : problem.rows) scale_by_largest(value, row);
  return answer;
}

}  // namespace reference
}  // namespace rlguard::test
