#include "laws/step_references.h"
#include "laws/terms.h"

namespace rlguard::test::reference {
namespace {

// Turns the per-token losses into the "value" field.
void reduce(const Problem& problem, std::vector<Entry> losses, const std::string& reduction,
            std::optional<double> denominator, Answer& answer) {
  if (reduction == "none") {
    answer.add(problem, "value", Field::kPerElement) = std::move(losses);
    return;
  }
  Entry sum;
  Wide rows = 0;
  for (const Positions& row : problem.rows) {
    Entry row_sum;
    for (const int64_t i : row) row_sum += {losses[i].value, losses[i].scale, 1};
    sum += reduction == "seq_mean_token_mean" ? divided(row_sum, count(row)) : row_sum;
    rows += row.empty() ? 0 : 1;
  }
  Wide divisor = reduction == "token_mean" ? count(problem.used) : rows;
  if (reduction == "sum") divisor = 1;
  answer.add(problem, "value", Field::kPerScope)[0] =
      divided(sum, denominator ? *denominator : divisor);
}

void add_token_mean(const Problem& problem, const std::string& name, const Entry& sum,
                    Answer& answer) {
  answer.add(problem, name, Field::kPerScope, Field::kDetached)[0] =
      divided(sum, count(problem.used));
}

class PolicyLoss {
 public:
  PolicyLoss(const Problem& problem, const PolicyLossOptions& options, bool on_policy)
      : problem_(problem),
        options_(options),
        on_policy_(on_policy),
        low_(1 - Wide{options.clip_low}),
        high_(1 + Wide{options.clip_high}),
        dual_(options.dual_clip.value_or(kUnbounded)),
        clamp_(options.clamp.value_or(kUnbounded)),
        losses_(problem.arguments[0].size()) {}

  Answer solve() && {
    const std::string& kind = options_.kind;
    const auto add_row = kind == "ppo"              ? &PolicyLoss::ppo
                         : kind == "gspo"           ? &PolicyLoss::gspo
                         : kind == "cispo"          ? &PolicyLoss::cispo
                         : kind == "sapo"           ? &PolicyLoss::sapo
                         : kind == "gmpo"           ? &PolicyLoss::gmpo
                         : kind == "dro"            ? &PolicyLoss::dro
                         : kind == "kl_cov"         ? &PolicyLoss::kl_cov
                         : kind == "vespo"          ? &PolicyLoss::vespo
                         : kind.starts_with("dppo") ? &PolicyLoss::dppo
                                                    : &PolicyLoss::reinforce;
    for (const Positions& row : problem_.rows) (this->*add_row)(row);
    const bool by_rows = kind == "gspo" || kind == "sapo" || kind == "gmpo";
    reduce(problem_, std::move(losses_),
           options_.reduction.value_or(by_rows ? "seq_mean_token_mean" : "token_mean"),
           options_.denominator.number(), answer_);
    add_token_mean(problem_, "pg_clipfrac", clipped_, answer_);
    add_token_mean(problem_, "pg_clipfrac_lower", clipped_lower_, answer_);
    add_token_mean(problem_, "ppo_kl", kl_, answer_);
    return std::move(answer_);
  }

 private:
  const Real& log_prob(int64_t i) const { return problem_.arguments[0][i]; }
  Real log_ratio(int64_t i) const {
    return log_prob(i) - problem_.arguments[on_policy_ ? 0 : 1][i].value();
  }
  Wide advantage(int64_t i) const { return problem_.arguments[on_policy_ ? 1 : 2][i].value(); }
  Wide weight(int64_t i) const {
    return options_.weights ? problem_.arguments.back()[i].value() : 1;
  }
  Wide gain(int64_t i) const { return -weight(i) * advantage(i); }

  // Also counts the token in `ppo_kl` and, if it is, as clamped.
  Real token_ratio(int64_t i) {
    const Real bounded = clamped(problem_, log_ratio(i), clamp_, answer_);
    kl_ += relative_to_itself(-bounded.value());
    return exp(bounded);
  }

  void ppo(const Positions& row) {
    for (const int64_t i : row) {
      const Real ratio = token_ratio(i);
      const Wide a = advantage(i);
      losses_[i] =
          relative_to_itself(gain(i) * (a >= 0 ? clip(ratio, 0, high_) : clip(ratio, low_, dual_)));
      clipped_ += indicator((a > 0 && ratio.value() > high_) || (a < 0 && ratio.value() < low_));
      clipped_lower_ += indicator(a < 0 && ratio.value() > dual_);
    }
  }

  void cispo(const Positions& row) {
    for (const int64_t i : row) {
      const Wide ratio = token_ratio(i).value();
      losses_[i] = relative_to_itself(gain(i) * std::clamp(ratio, low_, high_) * log_prob(i));
      clipped_ += indicator(ratio < low_ || ratio > high_);
    }
  }

  void sapo(const Positions& row) {
    for (const int64_t i : row) {
      const Real ratio = token_ratio(i);
      const Wide tau = advantage(i) > 0 ? options_.tau_pos : options_.tau_neg;
      const Wide odds = std::exp(-tau * (ratio.value() - 1));
      const Wide gate = 1 / (1 + odds);
      const Wide slope = 4 * gate * gate * odds;
      // The odds carry the error of their exponent, and may underflow.
      const Wide slope_terms =
          slope * (1 + tau * (ratio.value() + 1)) + 4 * problem_.least_normal / problem_.bound;
      losses_[i] =
          relative_to_itself(gain(i) * function_of(ratio, 4 / tau * gate, slope, slope_terms));
    }
  }

  void reinforce(const Positions& row) {
    for (const int64_t i : row) {
      token_ratio(i);
      losses_[i] = relative_to_itself(gain(i) * log_prob(i));
    }
  }

  // An indicator.
  Entry has_moved_too_far(int64_t i) const {
    const Wide now = std::min<Wide>(log_prob(i).value(), 0);
    const Wide old = std::min<Wide>(problem_.arguments[1][i].value(), 0);
    const Wide p = std::exp(now), q = std::exp(old), sign = advantage(i) > 0 ? 1 : -1;
    const Wide limit = advantage(i) > 0 ? options_.clip_high : options_.clip_low;
    if (options_.kind == "dppo_tv") return above(problem_, {sign * (p - q), p + q}, limit);
    if (sign * (now - old) <= 0) return {};
    const Wide own = q * (old - now);
    const Wide others =
        -std::expm1(old) * std::log((1e-8L - std::expm1(old)) / (1e-8L - std::expm1(now)));
    return above(problem_, {own + others, 1 + std::abs(own) + std::abs(others)}, limit);
  }

  void dppo(const Positions& row) {
    const Wide cap = options_.dual_clip.value_or(20);
    for (const int64_t i : row) {
      const Wide ratio = token_ratio(i).value(), slope = gain(i) * std::min(ratio, cap);
      const Entry cut = has_moved_too_far(i);
      clipped_ += cut;
      if (surely(cut)) continue;
      const Wide loss = slope * log_prob(i).value(), doubt = std::max<Wide>(1, cut.scale);
      losses_[i] = {function_of(log_prob(i), loss, slope, std::abs(slope) * doubt),
                    std::abs(loss) * doubt};
      clipped_lower_ += possibly(cut) ? undecided(problem_) : above(problem_, {ratio, ratio}, cap);
    }
  }

  void dro(const Positions& row) {
    for (const int64_t i : row) {
      token_ratio(i);
      losses_[i] = relative_to_itself(gain(i) * log_prob(i));
      losses_[i] += relative_to_itself(weight(i) * options_.beta * log_ratio(i) * log_ratio(i) / 2);
    }
  }

  // With a `cov_share` of 1. The families test the selection.
  void kl_cov(const Positions& row) {
    for (const int64_t i : row) {
      const Real d = log_ratio(i);
      const Wide sign = d.value() == 0 ? 0 : std::copysign(Wide{1}, d.value());
      losses_[i] = relative_to_itself(gain(i) * token_ratio(i));
      losses_[i] += relative_to_itself(weight(i) * options_.beta * sign * d);
      clipped_ += indicator(true);
    }
  }

  void vespo(const Positions& row) {
    const Wide lowest = std::log(1e-8L);
    Entry sum;
    for (const int64_t i : row) {
      kl_ += relative_to_itself(-log_ratio(i).value());
      if (weight(i) == 0) continue;
      sum += relative_to_itself(std::clamp<Wide>(log_ratio(i).value(), -clamp_, clamp_));
      sum += relative_to_itself(std::clamp<Wide>(std::log(weight(i)), lowest, 20));
    }
    for (const int64_t i : row) {
      if (weight(i) == 0) continue;
      const Wide k = advantage(i) > 0 ? 2 : 3, lambda = advantage(i) > 0 ? 3 : 2;
      const auto factor = [&](Wide log) {
        const Wide s = std::clamp<Wide>(log, lowest, 20);
        return std::exp(lambda + k * s - lambda * std::exp(s));
      };
      const Wide s = sum.value.value(), error = problem_.bound * (1 + std::abs(s) + sum.scale);
      const Wide phi = factor(s);
      const Wide spread =
          std::max(std::abs(factor(s - error) - phi), std::abs(factor(s + error) - phi));
      const Wide terms = std::abs(advantage(i)) * (phi * (1 + k) + spread / problem_.bound);
      const Wide slope = -advantage(i) * phi;
      losses_[i] = {function_of(log_prob(i), slope * log_prob(i).value(), slope, terms),
                    terms * log_prob(i).magnitude()};
    }
  }

  // Follows `own` one for one, unless the indicator `cut` is set.
  static Entry row_loss(const Real& own, Wide value, Wide scale, const Entry& cut) {
    if (surely(cut)) return {value, scale};
    return {function_of(own, value, value, scale * std::max(Wide{1}, cut.scale)), scale};
  }

  void gspo(const Positions& row) {
    Entry sum;
    for (const int64_t i : row) sum += relative_to_itself(log_ratio(i).value());
    kl_ += times(sum, -1);
    const Entry mean = divided(sum, count(row));
    count_clamped_row(problem_, row, mean, clamp_, answer_);
    const Entry beyond_clamp = outside(problem_, mean, -clamp_, clamp_);
    const Entry ratio = exp_of_sum(problem_, mean, clamp_);
    // Compared as logarithms, since a sum's error is not symmetric about its exponential.
    const Entry log = surely(beyond_clamp) ? Entry{std::log(ratio.value.value())} : mean;
    for (const int64_t i : row) {
      const Wide a = advantage(i);
      const Wide least = a < 0 ? low_ : 0;
      const Wide most = a < 0 ? dual_ : high_;
      const Entry under = below(problem_, log, std::log(least));
      const Entry over = above(problem_, log, std::log(most));
      const Wide bounded = std::clamp(ratio.value.value(), least, most);
      const Wide scale = surely(either(under, over)) ? bounded : std::max(bounded, ratio.scale);
      losses_[i] = row_loss(log_ratio(i), gain(i) * bounded, std::abs(gain(i)) * scale,
                            either(beyond_clamp, either(under, over)));
      if (a != 0) clipped_ += a > 0 ? over : under;
      if (a < 0) clipped_lower_ += over;
    }
  }

  Real gmpo_exponent(int64_t i) const {
    if (advantage(i) > 0) return clip(log_ratio(i), -kInfinity, options_.clip_high);
    return advantage(i) < 0 ? clip(log_ratio(i), -options_.clip_low, kInfinity) : 0;
  }

  void gmpo(const Positions& row) {
    Entry exponents;
    Entry advantages;
    Entry log_weights;
    for (const int64_t i : row) {
      const Wide d = log_ratio(i).value();
      exponents += relative_to_itself(gmpo_exponent(i).value());
      advantages += relative_to_itself(advantage(i));
      if (options_.weights) log_weights += relative_to_itself(std::log(weight(i) + 1e-10L));
      const Entry out = indicator(d < -options_.clip_low || d > options_.clip_high);
      if (advantage(i) != 0) (advantage(i) > 0 ? clipped_ : clipped_lower_) += out;
      kl_ += relative_to_itself(-d);
    }
    const Entry mean = divided(exponents, count(row));
    count_clamped_row(problem_, row, mean, clamp_, answer_);
    const Entry ratio = exp_of_sum(problem_, mean, clamp_);
    const Entry a = divided(advantages, count(row));
    const Entry log_weight = divided(log_weights, count(row));
    const Wide w = std::exp(log_weight.value.value());
    const Wide loss = -a.value.value() * ratio.value.value() * w;
    const Wide scale = a.scale * w * (ratio.scale + ratio.value.value() * log_weight.scale);
    const Entry beyond_clamp = outside(problem_, mean, -clamp_, clamp_);
    for (const int64_t i : row) losses_[i] = row_loss(gmpo_exponent(i), loss, scale, beyond_clamp);
  }

  const Problem& problem_;
  const PolicyLossOptions& options_;
  const bool on_policy_;
  const Wide low_;
  const Wide high_;
  const Wide dual_;
  const double clamp_;
  std::vector<Entry> losses_;
  Entry clipped_;
  Entry clipped_lower_;
  Entry kl_;
  Answer answer_;
};

}  // namespace

Answer policy_loss(const Problem& problem, const PolicyLossOptions& options, bool on_policy) {
  return PolicyLoss(problem, options, on_policy).solve();
}

Answer kl_estimate(const Problem& problem, const KlOptions& options) {
  Answer answer;
  const bool plus = options.kind.ends_with('+');
  const std::string kind = options.kind.substr(0, options.kind.size() - (plus ? 1 : 0));
  const Wide cap = options.cap.value_or(kUnbounded);
  std::vector<Entry> losses(problem.arguments[0].size());
  for (const int64_t i : problem.used) {
    const Real x = problem.arguments[0][i] - problem.arguments[1][i];
    Real estimate = x;
    if (kind == "k3" || kind == "low_var_kl") {
      const Real bounded = clamped(problem, x, options.clamp, answer);
      estimate =
          function_of(bounded, exp_remainder(-bounded.value()), -std::expm1(-bounded.value()));
    } else if (kind == "k2" || kind == "mse") {
      estimate = x * x / 2;
    } else if (kind == "abs") {
      estimate = x.value() == 0 ? 0 : x * std::copysign(Wide{1}, x.value());
    }
    estimate = clip(estimate, -cap, cap);
    if (plus || options.straight_through) estimate = function_of(x, estimate.value(), x.value());
    losses[i] = relative_to_itself(estimate);
  }
  reduce(problem, std::move(losses), options.reduction.value_or("token_mean"),
         options.denominator.number(), answer);
  return answer;
}

Answer value_loss(const Problem& problem, const ValueLossOptions& options) {
  Answer answer;
  const Wide limit = options.clip.value_or(kUnbounded);
  std::vector<Entry> losses(problem.arguments[0].size());
  const auto penalty = [huber = options.huber.value_or(kUnbounded)](const Real& error) {
    if (error.magnitude() <= huber) return error * error / 2;
    return huber * (error * std::copysign(Wide{1}, error.value()) - huber / 2);
  };
  Entry clipped;
  for (const int64_t i : problem.used) {
    const Real& value = problem.arguments[0][i];
    const Wide old = problem.arguments[1][i].value();
    const Wide target = problem.arguments[2][i].value();
    const Real error = value - target;
    losses[i] = relative_to_itself(penalty(error));
    const Wide clipped_value = std::clamp(value.value(), old - limit, old + limit);
    if (clipped_value == value.value()) continue;

    const Wide clipped_error = clipped_value - target;
    const Wide terms = std::abs(old) + limit + std::abs(target);
    const Wide lead = std::abs(clipped_error) - error.magnitude();
    const bool exact_tie = clipped_error == -error.value() && problem.epsilon * terms < limit;
    if (!exact_tie && std::abs(lead) <= problem.epsilon * terms) {
      // The two errors round to the same size, so either may be taken as the larger.
      losses[i] = {function_of(value, losses[i].value.value(), error.value(),
                               error.magnitude() / problem.bound),
                   penalty(terms).value()};
      clipped += undecided(problem);
    } else if (lead > 0) {
      losses[i] = {penalty(clipped_error), penalty(terms).value()};
      clipped += indicator(true);
    }
  }
  reduce(problem, std::move(losses), options.reduction.value_or("token_mean"),
         options.denominator.number(), answer);
  add_token_mean(problem, "vf_clipfrac", clipped, answer);
  return answer;
}

Answer aggregate(const Problem& problem, const AggregateOptions& options) {
  Answer answer;
  std::vector<Entry> losses(problem.arguments[0].size());
  for (const int64_t i : problem.used) losses[i] = relative_to_itself(problem.arguments[0][i]);
  reduce(problem, std::move(losses), options.reduction.value_or("token_mean"),
         options.denominator.number(), answer);
  return answer;
}

}  // namespace rlguard::test::reference
