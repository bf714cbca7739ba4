#include "laws/step_references.h"
#include "laws/terms.h"

namespace rlguard::test::reference {
namespace {

// One for each used token, or for each row that has one.
using Entries = std::vector<Entry>;

Entry sum_of(const Entries& entries) {
  Entry sum;
  for (const Entry& entry : entries) sum += {entry.value, entry.scale, entry.roundings + 1};
  return sum;
}

Entry mean_of(const Entries& entries) { return divided(sum_of(entries), count(entries)); }

Entry max_of(const Entries& entries) {
  if (entries.empty()) return {};
  Entry most = entries[0];
  for (const Entry& entry : entries) {
    most = {std::max(most.value.value(), entry.value.value()), std::max(most.scale, entry.scale),
            1};
  }
  return most;
}

Entries each(const Entries& entries, const auto& function) {
  Entries results;
  results.reserve(entries.size());
  for (const Entry& entry : entries) results.push_back(function(entry));
  return results;
}

Entry negated(const Entry& x) { return times(x, -1); }
Entry absolute(const Entry& x) { return {x.value.magnitude(), x.scale, x.roundings}; }
Entry less_one(const Entry& x) { return {x.value - 1, x.scale + 1}; }

Entry min_of(const Entries& entries) { return negated(max_of(each(entries, negated))); }

Entry any_of(const Entries& indicators) {
  Entry any;
  for (const Entry& indicator : indicators) any = either(any, indicator);
  return any;
}

Series centered(const Entries& entries) {
  Series values;
  Positions all;
  for (const Entry& entry : entries) {
    all.push_back(std::ssize(values));
    values.push_back(entry.value);
  }
  return deviations(values, all);
}

// Its error is the root mean square of the entries' own.
Entry deviation_of(const Entries& entries, Wide correction) {
  if (count(entries) <= correction) return {};
  Wide squares = 0;
  for (const Entry& entry : entries) squares += entry.scale * entry.scale;
  return {sqrt(variance(centered(entries), correction)),
          std::sqrt(squares / (count(entries) - correction)), 2};
}

Entry correlation_of(const Problem& problem, const Entries& x, const Entries& y) {
  const Entry x_spread = deviation_of(x, 0);
  const Entry y_spread = deviation_of(y, 0);
  const Wide spreads = x_spread.value.value() * y_spread.value.value();
  if (spreads == 0) return {};
  const auto blur = [&](const Entry& spread) {
    return (spread.scale + problem.least_normal) / spread.value.value();
  };
  return {dot(centered(x), centered(y)) / count(x) / spreads, blur(x_spread) + blur(y_spread)};
}

Entry effective_share_of(const Entries& weights) {
  const Entry mean = mean_of(weights);
  const Entry square = mean_of(
      each(weights, [](const Entry& w) { return Entry{w.value * w.value, w.scale * w.scale}; }));
  if (square.value.value() == 0) return {};
  const Wide share = (mean.value * mean.value / square.value).value();
  return {share, share * std::sqrt(square.scale / square.value.value())};
}

class Rollout {
 public:
  Rollout(const Problem& problem, double clamp) : problem_(problem), clamp_(clamp) {
    for (const Positions& row : problem.rows) {
      if (!row.empty()) rows_.push_back(&row);
    }
  }

  Answer correction(const RolloutCorrectionOptions& options) && {
    const bool by_sequence = options.level == "sequence";
    const Entries y = log_ratios();
    Entries raw;
    if (by_sequence) {
      const Entries sums = by_row(y, sum_of);
      for (size_t r = 0; r < sums.size(); ++r)
        count_clamped_row(problem_, *rows_[r], sums[r], clamp_, answer_);
      raw = each(sums, [&](const Entry& sum) { return exp_of_sum(problem_, sum, clamp_); });
    } else {
      raw = each(bounded(y, answer_), power);
    }
    const auto by_token = [&](const Entries& entries) {
      return by_sequence ? spread(entries) : entries;
    };
    const Wide cap = options.cap.value_or(kUnbounded);
    const Wide low = options.band ? options.band->first : options.floor.value_or(1 / cap);
    const Wide high = options.band ? options.band->second : cap;
    const auto too_high = [&](const Entry& w) { return above(problem_, w, high); };
    const auto too_low = [&](const Entry& w) { return below(problem_, w, low); };
    const auto out = [&](const Entry& w) { return outside(problem_, w, low, high); };
    const Entries cut = each(raw, [&](const Entry& w) -> Entry {
      if (options.band) {
        return surely(out(w)) ? Entry{} : Entry{w.value, w.scale * std::max(Wide{1}, out(w).scale)};
      }
      const Wide floor = options.floor.value_or(0);
      const Real value = clip(w.value, floor, cap);
      return {value, surely(outside(problem_, w, floor, cap)) ? value.value()
                                                              : std::max(value.value(), w.scale)};
    });

    Entries weights = by_token(cut);
    const Entries row_weights = by_row(weights, mean_of);
    const Entries row_raw = by_row(by_token(raw), mean_of);
    report("is_mean", mean_of(weights));
    report("is_std", deviation_of(weights, 0));
    report("is_max", max_of(by_sequence ? raw : cut));
    report("is_min", min_of(by_sequence ? raw : cut));
    report("is_eff_sample_size", effective_share_of(weights));
    report("is_ratio_fraction_high", mean_of(each(raw, too_high)));
    report("is_ratio_fraction_low", mean_of(each(raw, too_low)));
    report("is_seq_mean", mean_of(row_weights));
    report("is_seq_std", deviation_of(row_weights, 1));
    report("is_seq_max", max_of(row_weights));
    report("is_seq_min", min_of(row_weights));
    report("is_seq_max_deviation", max_of(each(each(row_weights, less_one), absolute)));
    report("is_seq_fraction_high", mean_of(each(row_raw, too_high)));
    report("is_seq_fraction_low", mean_of(each(row_raw, too_low)));
    if (options.band) report("is_oob_ratio", mean_of(by_token(each(raw, out))));
    if (options.normalize) weights = normalized(weights, mean_of(cut));
    answer_.add(problem_, "value", Field::kPerElement, Field::kDetached) = in_place(weights);

    Entries dropped(y.size());
    for (const RejectionRule& rule : options.reject) merge(dropped, breaches(rule, y));
    if (!options.reject.empty()) {
      report("rs_masked_fraction", mean_of(dropped));
      report("rs_seq_masked_fraction", mean_of(by_row(dropped, any_of)));
    }
    if (options.veto) merge(dropped, spread(vetoed_rows(y, *options.veto)));
    answer_.rejected = in_place(dropped);
    return std::move(answer_);
  }

  Answer metrics(std::optional<double> veto) && {
    const Entries y = log_ratios();
    const Entries y_hat = bounded(y, answer_);
    const auto probability = [](const Entry& x) { return power({clip(x.value, -kInfinity, 80)}); };
    const Entries trained = each(argument(0), probability);
    const Entries sampled = each(argument(1), probability);
    Entries gaps = each(sampled, negated);
    for (size_t i = 0; i < gaps.size(); ++i) gaps[i] = absolute(gaps[i] += trained[i]);
    add("training/rollout_probs_diff_valid", indicator(!y.empty()));
    add("training/rollout_probs_diff_max", max_of(gaps));
    add("training/rollout_probs_diff_mean", mean_of(gaps));
    add("training/rollout_probs_diff_std", deviation_of(gaps, 1));
    add("training/rollout_actor_probs_pearson_corr", correlation_of(problem_, trained, sampled));

    // Beyond this an exponential has left the range of float64, and stays in that of the reference.
    constexpr Wide kBeyondAnyDtype = 800;
    for (const size_t a : {0, 1}) {
      const std::string side = a == 0 ? "rollout_corr/training" : "rollout_corr/rollout";
      const Entries log_ppl = each(by_row(argument(a), mean_of), negated);
      add(side + "_log_ppl", mean_of(log_ppl));
      add(side + "_ppl", mean_of(powers(log_ppl, kBeyondAnyDtype)));
    }
    const auto squared_less_one = [](const Entry& w) {
      return less_one(times(w, w.value.value()));
    };
    const auto doubled = [](const Entry& x) { return times(x, 2); };
    const Entries e = each(by_row(y, mean_of), negated);
    add("rollout_corr/kl", negated(mean_of(y)));
    add("rollout_corr/k3_kl", mean_of(each(y_hat, k3)));
    add("rollout_corr/chi2_token", mean_of(each(each(y_hat, power), squared_less_one)));
    add("rollout_corr/log_ppl_diff", mean_of(e));
    add("rollout_corr/log_ppl_abs_diff", mean_of(each(e, absolute)));
    add("rollout_corr/log_ppl_diff_max", max_of(e));
    add("rollout_corr/log_ppl_diff_min", min_of(e));
    add("rollout_corr/ppl_ratio", mean_of(powers(e, clamp_)));
    add("rollout_corr/chi2_seq",
        mean_of(each(powers(each(by_row(y, sum_of), doubled), 2 * clamp_), less_one)));
    if (veto) vetoed_rows(y, *veto);
    add_share_of_faults("rollout_corr/nonfinite_token_fraction", problem_.position_tally);
    add_share_of_faults("rollout_corr/nonfinite_seq_fraction", problem_.row_tally);
    return std::move(answer_);
  }

 private:
  static Entry power(const Entry& x) { return relative_to_itself(exp(x.value)); }
  static Entry k2(const Entry& y) { return relative_to_itself(y.value * y.value / 2); }
  static Entry k3(const Entry& y) { return relative_to_itself(exp_remainder(y.value.value())); }

  static void merge(Entries& indicators, const Entries& more) {
    for (size_t i = 0; i < more.size(); ++i) indicators[i] = either(indicators[i], more[i]);
  }

  Entries argument(size_t index) const {
    Entries entries;
    for (const int64_t i : problem_.used)
      entries.push_back(relative_to_itself(problem_.arguments[index][i]));
    return entries;
  }

  Entries log_ratios() const {
    Entries entries;
    for (const int64_t i : problem_.used) {
      entries.push_back(relative_to_itself(problem_.arguments[0][i] - problem_.arguments[1][i]));
    }
    return entries;
  }

  Entries bounded(const Entries& y, Answer& counter) const {
    return each(y, [&](const Entry& x) {
      return relative_to_itself(clamped(problem_, x.value, clamp_, counter));
    });
  }

  Entries powers(const Entries& sums, Wide limit) const {
    return each(sums, [&](const Entry& sum) { return exp_of_sum(problem_, sum, limit); });
  }

  Entries by_row(const Entries& tokens, Entry (*reduce)(const Entries&)) const {
    Entries results;
    auto first = tokens.begin();
    for (const Positions* row : rows_) {
      results.push_back(reduce({first, first + std::ssize(*row)}));
      first += std::ssize(*row);
    }
    return results;
  }

  Entries spread(const Entries& rows) const {
    Entries tokens;
    for (size_t r = 0; r < rows.size(); ++r) tokens.insert(tokens.end(), rows_[r]->size(), rows[r]);
    return tokens;
  }

  Entries in_place(const Entries& tokens) const {
    Entries all(problem_.arguments[0].size());
    for (size_t k = 0; k < tokens.size(); ++k) all[problem_.used[k]] = tokens[k];
    return all;
  }

  Entries normalized(const Entries& weights, const Entry& mean) {
    const bool divides = mean.value.value() > 1e-8;
    report("is_batch_norm_factor", divides ? mean : indicator(!weights.empty()));
    if (!divides) return weights;
    const Wide blur = mean.scale / mean.value.value();
    return each(weights, [&](const Entry& w) {
      return divided({w.value, w.scale + (blur - 1) * w.value.value()}, mean.value.value());
    });
  }

  Entries breaches(const RejectionRule& rule, const Entries& y) const {
    const std::string& name = rule.name;
    const bool is_k1 = name.ends_with("k1");
    Answer uncounted;
    Entries statistic = each(bounded(y, uncounted), is_k1                  ? negated
                                                    : name.ends_with("k2") ? k2
                                                                           : k3);
    if (name.starts_with("seq_")) {
      statistic = spread(by_row(statistic, name.starts_with("seq_sum")    ? sum_of
                                           : name.starts_with("seq_mean") ? mean_of
                                                                          : max_of));
    }
    const Wide low = is_k1 ? std::log(rule.low.value_or(1 / rule.high)) : -kInfinity;
    const Wide high = is_k1 ? std::log(rule.high) : rule.high;
    return each(statistic, [&](const Entry& x) { return outside(problem_, x, low, high); });
  }

  // Also reports the two metrics of the veto.
  Entries vetoed_rows(const Entries& y, double veto) {
    const Entries tokens =
        each(y, [&](const Entry& x) { return below(problem_, x, std::log(veto)); });
    Entries rows = by_row(tokens, any_of);
    report("is_veto_fraction", mean_of(rows));
    report("is_catastrophic_token_fraction", mean_of(tokens));
    return rows;
  }

  // A metric has twice the bound of a result.
  void add(const std::string& key, const Entry& metric, Field::Kind kind = Field::kDetached) {
    answer_.add(problem_, key, Field::kPerScope, kind)[0] = {metric.value, 2 * metric.scale,
                                                             metric.roundings};
  }
  void report(const std::string& key, const Entry& metric) {
    add("rollout_corr/rollout_" + key, metric);
  }
  void add_share_of_faults(const std::string& key, const Tally& tally) {
    add(key,
        divided(relative_to_itself(static_cast<Wide>(tally.bad)), static_cast<Wide>(tally.kept)),
        Field::kShareOfFaults);
  }

  const Problem& problem_;
  const double clamp_;
  std::vector<const Positions*> rows_;  // Those that are not empty.
  Answer answer_;
};

}  // namespace

Answer rollout_correction(const Problem& problem, const RolloutCorrectionOptions& options) {
  return Rollout(problem, options.clamp).correction(options);
}

Answer rollout_metrics(const Problem& problem, const RolloutMetricsOptions& options) {
  return Rollout(problem, options.clamp).metrics(options.veto);
}

}  // namespace rlguard::test::reference
