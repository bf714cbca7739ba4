#include <ATen/ops/stack.h>
#include <fmt/format.h>

#include <cmath>

#include "generated/rollout.h"
#include "rlguard/math/formulas/rollout/correction.h"
#include "runtime/conversions.h"
#include "runtime/packing.h"

namespace rlguard::ops {
namespace {

using Interval = math::CorrectionParams::Interval;

template <class C>
Job drift_job(const C& call) {
  return packed(call, {.guard = call.guard(),
                       .float64 = has_float64({call.log_probs, call.rollout_log_probs}),
                       .pooled = true,
                       .mask = call.mask(call.log_probs),
                       .inputs = {call.log_probs, call.rollout_log_probs},
                       .group = call.group()});
}

math::DriftParams drift_params(double clamp, std::optional<double> veto) {
  return {clamp, veto.has_value() ? std::log(*veto) : -math::kInfinity};
}

void check_interval(const Call& call, std::string_view name, Interval interval) {
  if (interval.low >= 0 && interval.low <= interval.high && interval.low <= math::kLargest<float>)
    return;
  call.refuse(name, "have 0 <= low <= high",
              fmt::format("low {} and high {}", interval.low, interval.high));
}

void read_rules(const RolloutCorrectionCall& call, math::CorrectionParams& params) {
  for (auto& scope : params.rules)
    std::ranges::fill(scope, Interval{-math::kInfinity, math::kInfinity});
  const auto names = call.reject.value_or(std::vector<std::string>());
  const auto bounds = call.reject_bounds.value_or(std::vector<double>());
  if (bounds.size() != 2 * names.size()) {
    call.refuse("reject_bounds", "hold a low and a high for each rule",
                fmt::format("{} numbers", bounds.size()));
  }
  for (size_t i = 0; i < names.size(); ++i) {
    const std::string& name = names[i];
    const size_t found =
        call.choice("reject", name,
                    {"token_k1", "token_k2", "token_k3", "seq_sum_k1", "seq_sum_k2", "seq_sum_k3",
                     "seq_mean_k1", "seq_mean_k2", "seq_mean_k3", "seq_max_k2", "seq_max_k3"});
    const size_t statistic = name.back() - '1';
    const std::string what = fmt::format("reject['{}']", name);
    Interval given{bounds[2 * i], bounds[2 * i + 1]};
    const bool has_low = given.low != kNoLowBound;
    if (has_low && statistic > 0) call.refuse(what, "be one threshold", "a low and a high");
    if (!has_low && !(given.high >= (statistic == 0 ? 1 : 0))) {
      call.refuse(what, statistic == 0 ? "be at least 1, or a low and a high" : "be at least 0",
                  fmt::format("{}", given.high));
    }
    if (!has_low) given.low = statistic == 0 ? 1 / given.high : 0;
    check_interval(call, what, given);
    if (statistic == 0) given = {std::log(given.low), std::log(given.high)};
    Interval& rule = params.rules[found / math::CorrectionParams::kStatistics][statistic];
    rule = {std::max(rule.low, given.low), std::min(rule.high, given.high)};
    (found < math::CorrectionParams::kStatistics ? params.rejects_tokens : params.rejects_rows) =
        true;
    params.has_k3_rule |= statistic == 2;
  }
}

math::CorrectionParams correction_params(const RolloutCorrectionCall& call) {
  math::CorrectionParams params{drift_params(call.clamp, call.veto),
                                call.level.value == RolloutCorrectionCall::Level::kSequence,
                                call.band.has_value()};
  if (call.band.has_value()) {
    const std::vector<double>& band = *call.band;
    if (band.size() != 2)
      call.refuse("band", "be a low and a high", fmt::format("{} numbers", band.size()));
    params.limits = params.kept = {band[0], band[1]};
    check_interval(call, "band", params.kept);
  } else {
    const double cap = call.cap;
    params.kept = {call.floor.value_or(0), cap};
    if (params.kept.low > std::min(cap, math::kLargest<float>)) {
      call.refuse("floor", fmt::format("be finite and at most cap ({})", cap),
                  fmt::format("{}", params.kept.low));
    }
    params.limits = {call.floor.value_or(1 / cap), cap};
  }
  read_rules(call, params);
  return params;
}

}  // namespace

Tensors forward(const RolloutCorrectionCall& call) {
  Job job = drift_job(call);
  const math::CorrectionParams params = correction_params(call);
  add_row_outputs(job, math::CorrectionMetrics::kRowOutputs);
  Tensors results{per_position(job.data(), compute_dtype(job)),
                  per_position(job.data(), at::kBool)};
  results.insert(results.end(), job.row_outputs.begin(), job.row_outputs.end());
  const bool takes_two_passes = call.normalize || params.judges_rows();
  if (!takes_two_passes) job.outputs = {results[0], results[1]};
  results.push_back(run<math::CorrectionMetrics>(job, params));
  if (!takes_two_passes) return results;

  job.guard.reports = job.guard.raises = job.pooled = false;
  job.group = {};
  job.row_inputs = {call.normalize ? Input{job.row_outputs[0]} : constant(1)};
  job.row_outputs.clear();
  job.outputs = {results[0], results[1]};
  run<math::CorrectionWeights>(job, params);
  return results;
}

Tensors forward(const RolloutMetricsCall& call) {
  constexpr int kFused = math::RolloutMetrics::kRowOutputs;
  Job job = drift_job(call);
  add_row_outputs(job, kFused + 2);
  Tensors values(job.row_outputs.begin(), job.row_outputs.end());
  job.row_outputs.resize(kFused);
  job.row_kept = per_row(job, at::kLong);
  job.row_used = per_row(job, at::kLong);
  const at::Tensor health =
      values.emplace_back(run<math::RolloutMetrics>(job, drift_params(call.clamp, call.veto)));
  if (health.is_meta()) return values;

  // The pool never sees a response that is bad throughout, so these two come from the counts.
  const auto put_share = [&](int k, const at::Tensor& part, const at::Tensor& whole) {
    values[k].copy_(part.minimum(whole)).div_(whole.clamp_min(1));
  };
  put_share(kFused, row_of(health, kernels::kBad), row_of(health, kernels::kKept));
  const at::Tensor rows =
      job.group
          .gather(at::stack({job.row_used.lt(job.row_kept).sum(), job.row_kept.count_nonzero()}))
          .sum(0);
  put_share(kFused + 1, rows[0], rows[1]);
  return values;
}

}  // namespace rlguard::ops
